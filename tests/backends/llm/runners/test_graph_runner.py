from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.runners.graph_runner import PaddedLayout
from despina_backends.llm.runners.slots import HostSlotStore


def test_decoding_rows_are_not_padded_to_a_long_chunk():
    decoding = [Chunk(slot, 5, [1], 1) for slot in range(7)]
    prompt = Chunk(7, 0, [1] * 120, 0)
    assert list(PaddedLayout(HostSlotStore([(1, 1)], 8, 128)).passes([prompt, *decoding])) == [decoding, [prompt]]
