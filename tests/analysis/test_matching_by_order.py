from layerscope._analysis.matching.by_order import Likeness, paired

CONV, ADD, POOL = Likeness("convolution"), Likeness("elementwise"), Likeness("pooling")


def test_operators_that_were_fused_away_are_passed_over():
    ops = [CONV, Likeness("normalization"), ADD, CONV, ADD, POOL]
    assert paired([CONV, None, CONV, ADD, POOL], ops) == {0: 0, 2: 3, 3: 4, 4: 5}


def test_nothing_is_guessed_when_the_counts_differ():
    assert paired([CONV, ADD], [CONV, ADD, CONV, ADD]) == {}


def test_marks_pair_products_that_were_reordered():
    small, large = Likeness("convolution", 8), Likeness("convolution", 72)
    assert paired([small, large], [large, small]) == {0: 1, 1: 0}


def test_a_convolution_may_run_as_a_matrix_product():
    assert paired([Likeness("matmul")], [CONV]) == {0: 0}
