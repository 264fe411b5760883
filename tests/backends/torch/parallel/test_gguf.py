import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.support.engines import cpu, generate, running_engine
from tests.support.gguf_files import converted, quantized, write
from tests.support.plain import save_plain

from .helpers import TENSOR, on_cpu


async def test_two_ranks_read_their_parts_of_a_quantized_gguf(tmp_path):
    metadata, tensors = converted(save_plain(tmp_path, hidden_size=64, intermediate_size=128, head_dim=32))
    tensors |= {name: quantized(tensor, Type.Q5_1, None) for name, tensor in tensors.items() if tensor.ndim == 2}
    file = write(tmp_path / "model.gguf", metadata, tensors)
    logprobs = []
    for backend, config in ((cpu(), {}), (on_cpu(), TENSOR), (on_cpu(packed_weights=True), TENSOR)):
        async with running_engine(backend, file, dtype="float32", kv_cache_tokens=1024, **config) as engine:
            output = await generate(engine, range(20, 60), max_tokens=1, logprobs=1, prompt_logprobs=True)
        logprobs.append([entry.logprob for entry in output.prompt_logprobs])
    np.testing.assert_allclose(logprobs[1:], [logprobs[0]] * 2, atol=5e-4, rtol=0)
