"""When tables are sent, and what becomes of the memory that they are sent from."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton", "3.6")

import truestep as ts
from truestep.backends.triton import uploads


class Fake(uploads.Interpreted):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.current, self.in_capture, self.allocated = 0, False, []

    def stream(self):
        return self.current

    def capturing(self):
        return self.in_capture

    def pinned(self, size):
        assert not self.in_capture
        self.allocated.append(super().pinned(size))
        return self.allocated[-1]


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(uploads, "_reserve", uploads.Reserve())
    return Fake()


def test_a_table_is_sent_only_when_it_or_the_stream_changes(cuda):
    upload = uploads.Upload(cuda, torch.int64)
    first = upload.of(np.array([1, 2]))
    assert upload.of(np.array([1, 2])) is first
    second = upload.of(np.array([1, 3]))
    cuda.current = 7
    third = upload.of(np.array([1, 3]))
    assert third is not second
    assert [table.tolist() for table in (first, second, third)] == [[1, 2], [1, 3], [1, 3]]
    # A copy may still be waiting for each of these.
    assert [memory.view(torch.int64).tolist() for memory in cuda.allocated[1:]] == [
        [1, 2],
        [1, 3],
        [1, 3],
    ]


def test_the_sign_of_zero_is_a_change_and_nan_is_none(cuda):
    upload = uploads.Upload(cuda, torch.float64)
    first = upload.of(np.array([0.0, np.nan]))
    assert upload.of(np.array([0.0, np.nan])) is first
    assert upload.of(np.array([-0.0, np.nan]))[0].signbit()


def test_a_capture_and_the_steps_around_it_share_no_table(cuda):
    upload = uploads.Upload(cuda, torch.int64)
    before = upload.of(np.array([1, 2, 3]))
    cuda.in_capture = True
    captured = [upload.of(np.array(table)) for table in ([1, 2, 3], [4, 5, 6])]
    cuda.in_capture = False
    assert captured[0] is not before and upload.of(np.array([1, 2, 3])) is before
    assert upload.of(np.array([4, 5, 6])) is not captured[1]
    kept = [memory.view(torch.int64).tolist() for memory in uploads._reserve._taken]
    assert kept == [[1, 2, 3], [4, 5, 6]]


def test_a_step_between_captures_renews_the_reserve(cuda):
    upload, table = uploads.Upload(cuda, torch.int64), np.arange(10_000)
    upload.of(table)
    cuda.in_capture = True
    for _ in range(uploads.CAPTURES):
        upload.of(table)
    with pytest.raises(ts.TruestepError, match=r"cannot be captured.*Run one step"):
        for _ in range(2 * uploads.CAPTURES):
            upload.of(table)
    cuda.in_capture = False
    upload.of(table)
    cuda.in_capture = True
    assert upload.of(table).tolist() == table.tolist()
