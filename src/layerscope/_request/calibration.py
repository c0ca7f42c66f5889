"""`--calibration`: real samples, held in memory for a quantiser."""

from layerscope._base import units as units
from layerscope._request.dataset import Dataset, Feeds, adapt_feeds

MAX_BYTES = 10**9


def read_calibration(dataset: Dataset, timed: Feeds) -> tuple[list[Feeds], tuple[str, ...]]:
    """Read calls like `timed` into memory. Of too many, take a random part and warn of it."""
    call_bytes = sum(array.nbytes for array in timed.values())
    limit, warnings = max(MAX_BYTES // max(call_bytes, 1), 1) * dataset.batch, []
    if (count := dataset.count()) > limit:
        warnings.append(
            f"Calibration used a random {limit:,} of the {count:,} samples in {dataset.name}, as "
            f"it holds at most {MAX_BYTES // 10**9} GB of them."
        )
        dataset = dataset.split(limit)[0]
    return [adapt_feeds(feeds, timed) for feeds in dataset.feeds()], tuple(warnings)
