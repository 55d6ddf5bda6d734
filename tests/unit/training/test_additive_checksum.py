import itertools
import random

import pytest
import torch

from reknit.system.mappings import Mappings
from reknit.training.state.checksums import MODULUS, additive_checksum


@pytest.mark.parametrize("seed", range(40))
def test_the_pieces_add_up_to_the_whole_and_any_change_shows(seed):
    draw = random.Random(seed)
    dtype = draw.choice([torch.float32, torch.bfloat16, torch.int8])
    whole = (100 * torch.randn(draw.randint(40, 9000), generator=torch.Generator().manual_seed(seed))).to(dtype)
    edges = sorted({0, len(whole), *(8 * draw.randrange(len(whole) // 8) for _ in range(5))})
    pieces = (additive_checksum(whole[start:stop], dtype, start) for start, stop in itertools.pairwise(edges))
    expected = additive_checksum(whole, dtype)
    assert sum(pieces) % MODULUS == expected == additive_checksum(whole.double(), dtype)
    flipped = whole.clone()
    flipped.view(torch.uint8)[draw.randrange(whole.nbytes)] ^= 1 << draw.randrange(8)
    swapped = torch.cat([whole[8:16], whole[:8], whole[16:]])
    assert expected not in (additive_checksum(flipped, dtype), additive_checksum(swapped, dtype))


def test_memory_is_a_files_only_while_it_is_as_in_that_file(tmp_path):
    (path := tmp_path / "a b").write_bytes(bytes(1 << 16))
    mapped, own = torch.from_file(str(path), size=1 << 16, dtype=torch.uint8)[9000:], torch.zeros(1 << 16)
    file = Mappings().file_at(mapped.data_ptr(), mapped.nbytes)
    assert (file.path, file.is_cut_short()) == (path, False)
    assert Mappings().file_at(own.data_ptr(), own.nbytes) is None
    mapped[0] = 1
    assert Mappings().file_at(mapped.data_ptr(), mapped.nbytes) is None
    path.write_bytes(bytes(10))
    assert file.is_cut_short()
