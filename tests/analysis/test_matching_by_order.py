from layerscope._analysis.matching.by_order import MatchKey, pair_by_order

CONV, ADD, POOL = MatchKey("convolution"), MatchKey("elementwise"), MatchKey("pooling")


def test_operators_that_were_fused_away_are_passed_over():
    ops = [CONV, MatchKey("normalization"), ADD, CONV, ADD, POOL]
    assert pair_by_order([CONV, None, CONV, ADD, POOL], ops) == {0: 0, 2: 3, 3: 4, 4: 5}


def test_nothing_is_guessed_when_the_counts_differ():
    assert pair_by_order([CONV, ADD], [CONV, ADD, CONV, ADD]) == {}


def test_marks_pair_products_that_were_reordered():
    small, large = MatchKey("convolution", 8), MatchKey("convolution", 72)
    assert pair_by_order([small, large], [large, small]) == {0: 1, 1: 0}


def test_a_convolution_may_run_as_a_matrix_product():
    assert pair_by_order([MatchKey("matmul")], [CONV]) == {0: 0}
