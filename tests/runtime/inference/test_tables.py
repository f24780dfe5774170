from unittest.mock import Mock

import cv2
import numpy as np
import pytest

from edge_derain.runtime.inference.tables import TABLE_ROW_COUNT, get_table_rows, lookup_codes


@pytest.mark.parametrize("size", [(256, 256), (1, 1), (4, 1), (17, 3)])
@pytest.mark.parametrize("has_long_tables", [True, False])
def test_table_lookup_maps_every_code_pair_to_its_row(size, has_long_tables, monkeypatch):
    if not has_long_tables:
        monkeypatch.setattr(cv2, "LUT", Mock(side_effect=cv2.error))
    pairs = np.random.default_rng(0).permutation(1 << 16).astype(np.uint16)
    codes = pairs[: np.prod(size)].view(np.uint8).reshape(*size, 2)
    column = np.arange(TABLE_ROW_COUNT, dtype=np.float32)
    np.testing.assert_array_equal(
        lookup_codes(column, codes), column[get_table_rows(codes)], strict=True
    )
