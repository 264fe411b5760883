from slotserve.backends import LoadConfig
from slotserve.backends.paddle import PaddleBackend, PaddleOptions


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def download(tensor):
    return tensor.astype("float32").numpy()


async def limits_of(folder, options=None, **config):
    backend = PaddleBackend(PaddleOptions(**options or {}))
    config = {"threads": 1, "max_num_batched_tokens": 64, "max_num_seqs": 2, **config}
    try:
        return await backend.load(LoadConfig(model=folder, **config))
    finally:
        await backend.close()
