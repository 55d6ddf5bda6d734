import contextlib
import os
import zlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.rendezvous import job_store
from reknit.rendezvous.job_store import Envelope, TooLarge, Unreadable


@given(st.text(), st.sampled_from([1, 20_000]), st.sampled_from([None, b"secret"]))
def test_a_value_reads_back(text, repeats, secret):
    stored = Envelope(secret).wrap("key", msgspec.json.encode(text * repeats))
    assert Envelope(secret).unwrap("key", stored, str) == text * repeats


@given(st.data())
def test_a_signature_covers_every_byte(data):
    stored = bytearray(Envelope(b"secret").wrap("key", b'"value"'))
    stored[data.draw(st.integers(0, len(stored) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(Unreadable):
        Envelope(b"secret").unwrap("key", bytes(stored), str)


def test_a_signature_covers_the_key():
    with pytest.raises(Unreadable):
        Envelope(b"secret").unwrap("other key", Envelope(b"secret").wrap("key", b"1"), int)


@given(st.sampled_from([b"", b"- ", b"- j ", b"- z ", b'- j "']), st.binary())
def test_any_bytes_are_a_value_or_unreadable(start, rest):
    with contextlib.suppress(Unreadable):
        assert isinstance(Envelope().unwrap("key", start + rest, str), str)


def test_limits(monkeypatch):
    with pytest.raises(TooLarge, match="limit is 1,000,000"):
        Envelope().wrap("key", msgspec.json.encode(os.urandom(1_100_000)))
    with pytest.raises(Unreadable, match="limit is 1,000,000"):
        Envelope().unwrap("key", b"- j " + b" " * 1_000_000 + b"1", int)
    monkeypatch.setattr(job_store, "MAX_JSON_BYTES", 1000)
    with pytest.raises(Unreadable):
        Envelope().unwrap("key", b"- z " + zlib.compress(b" " * 1000 + b"1"), int)
