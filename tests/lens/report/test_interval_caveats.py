import numpy as np

import twinlens as tl
from twinlens.lens.report.interval_caveats import about_intervals


def test_doubts_about_intervals_are_said_only_where_they_arise():
    x, noise = np.random.default_rng(0).standard_normal((2, 4000, 60))
    few = tl.compare({"a": x[:100], "b": (x + 3 * noise)[:100]}, "cka")
    narrow, outside = about_intervals(few.table)
    assert narrow.startswith("1 of the 1 intervals may miss")
    assert "outside their own intervals" in outside
    assert few._page().warnings[-2:] == [narrow, outside]
    assert not list(
        about_intervals(tl.compare({"a": x[:, :4], "b": (x + noise)[:, :4]}, "cka").table)
    )
