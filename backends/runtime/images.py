"""Images on a step backend: loading the tower, running it in slices, and what a step needs to know of its pictures."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..batch import Batch, ImageSpan, Ints
from ..checkpoint import open_weights, read_config
from ..errors import CheckpointError
from ..interface import Capability, Limits, LoadConfig
from ..model import DecoderSpec, ImageRows, Loader, Ops
from .plan import ModelPlan

if TYPE_CHECKING:
    from ..model.vision.spec import VisionSpec

logger = logging.getLogger(__name__)

SLICE_SECONDS = 0.04  # of a tower's work between two steps; it ends with the piece that passes this
_LEAST_BUDGET = 32  # tokens; images are not worth cutting a step to fewer

Floats = NDArray[np.float32]


def plan_vision(config: LoadConfig, plan: ModelPlan) -> "VisionSpec | str":
    """The tower that is to be loaded, or else why the model takes no images."""
    if "vision_config" not in read_config(config.model):
        return "it has no vision tower"
    if config.language_model_only:
        return "its vision tower is turned off by --language-model-only or --limit-mm-per-prompt"
    if plan.pooling:
        return text_only("it is served as an embedding model")
    if config.tensor_parallel_size * config.pipeline_parallel_size > 1:
        return text_only("images are not supported with --tensor-parallel-size or --pipeline-parallel-size")
    from ..model.vision import read_vision  # with Pillow, which no other model needs

    try:
        spec = read_vision(config.model)
    except CheckpointError as error:
        return _unusable(error)
    if spec.two_way_tokens and config.attention_window:
        return text_only("its images, whose tokens see each other, are not supported with --attention-window")
    return spec


def load_vision(spec: "VisionSpec | str", config: LoadConfig, plan: ModelPlan, ops: Ops) -> "Vision | str":
    """Loads what `plan_vision` gave. A checkpoint whose tower is missing or unlike its config still serves text."""
    if isinstance(spec, str):
        return spec
    if spec.two_way_tokens and not ops.sees_ahead:
        return text_only("its images' tokens see each other, and this device's attention cannot do that")
    try:
        return Vision(spec, config, plan, ops)
    except CheckpointError as error:
        return _unusable(error)


def with_images(limits: Limits, vision: "Vision | str", budget: int) -> Limits:
    """Says whether images are taken. `budget` is a step's tokens, without the room for an image to end in."""
    if not isinstance(vision, str):
        overrun = vision.spec.two_way_tokens
        if not overrun or limits.max_num_batched_tokens >= overrun + min(budget, _LEAST_BUDGET):
            return replace(limits, capabilities=limits.capabilities | {Capability.IMAGES}, image_overrun=overrun)
        vision = text_only("the KV cache is too small for a step that holds an image; raise --kv-cache-tokens")
    return replace(limits, max_num_batched_tokens=min(limits.max_num_batched_tokens, budget), why_no_images=vision)


def text_only(reason: str) -> str:
    logger.warning("this model will take only text: %s", reason)
    return reason


def _unusable(error: CheckpointError) -> str:
    text_only(str(error))  # which has a path that clients are not to see
    return "its vision tower is not supported, or cannot be read; the server's log has the details"


class Vision:
    def __init__(self, spec: "VisionSpec", config: LoadConfig, plan: ModelPlan, ops: Ops) -> None:
        from ..model.vision.parts import TowerLoader

        assert isinstance(plan.architecture, DecoderSpec)
        self.spec = spec
        self._ops = ops
        with open_weights(config.model) as weights:
            self._tower = spec.build(TowerLoader(Loader(weights, ops, 0, ()), quantizes=config.quantization != "int4"))
        self._two_way = [spec.is_two_way(window) for window in plan.architecture.windows]
        rope = plan.architecture.attentions[0].rope
        self._frequencies = np.array(rope.frequencies if rope and spec.rope_sections else (), np.float32)
        # Which of a token's three places each pair turns with. They take turns, until a section is used up.
        self._axes = np.zeros(len(self._frequencies), int)
        for axis, pairs in enumerate(spec.rope_sections):
            self._axes[axis : 3 * pairs : 3] = axis

    def encoding(self, pixels: NDArray[np.uint8]) -> Callable[[], Floats | None]:
        """A function to call on the device thread until it gives the embeddings. Each call does a slice of the work."""
        spec = self.spec
        places = spec.places(spec.grid((pixels.shape[1], pixels.shape[0])))
        pieces = self._tower.encode(partial(spec.patches, pixels), places, spec.merge**2)
        scope = self._ops.immediately(max(self._ops.tower_rows, spec.merge**2))

        def advance() -> Floats | None:
            deadline = time.monotonic() + SLICE_SECONDS
            try:
                with scope():
                    next(pieces)
                    while time.monotonic() < deadline:
                        next(pieces)
            except StopIteration as end:
                return np.asarray(end.value)
            return None

        return advance

    def apply(self, batch: Batch) -> tuple[Batch, ImageRows | None]:
        """The batch as attention is to see it, and what images change about its tokens, if anything, in host arrays."""
        count = len(batch.tokens)
        is_text = np.ones((count, 1), np.float32)
        embeddings: Floats | None = None
        places = np.tile(batch.positions, (3, 1))
        last_seen = batch.positions.copy()
        for sequence, slot in enumerate(batch.slots.tolist()):
            if not (spans := batch.images.get(slot)):
                continue
            own = slice(batch.starts[sequence], batch.starts[sequence + 1])
            positions = batch.positions[own]
            first, end = positions.item(0), positions.item(-1) + 1
            for span in spans:
                if (low := max(span.start, first)) < (high := min(span.end, end)):
                    if embeddings is None:
                        embeddings = np.zeros((len(span.embeddings), count, span.embeddings.shape[2]), np.float32)
                    rows = slice(own.start + low - first, own.start + high - first)
                    embeddings[:, rows] = span.embeddings[:, low - span.start : high - span.start]
                    is_text[rows] = 0
                    last_seen[rows] = high - 1
            if self.spec.rope_sections:
                places[:, own] = _rope_places(positions, spans)
        angles = self._angles(places, batch.positions) if (places != batch.positions).any() else None
        if embeddings is None:
            return batch, None if angles is None else ImageRows(angles=angles)
        if self.spec.two_way_tokens:
            by_group = [last_seen if is_two_way else batch.positions for is_two_way in self._two_way]
            batch = replace(batch, last_seen=np.stack(by_group))
        return batch, ImageRows(angles, is_text, tuple(embeddings))

    def _angles(self, places: Ints, positions: Ints) -> Floats:
        """From where rope will turn each token to where M-RoPE wants it. Both round to float32, as in training."""
        wanted = places.T[:, self._axes].astype(np.float32) * self._frequencies
        angles = wanted.astype(np.float64) - positions[:, None].astype(np.float32) * self._frequencies
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def _rope_places(positions: Ints, spans: Sequence[ImageSpan]) -> Ints:
    """`[3, tokens]`: time, row and column. An image takes as many places as its longer side has tokens."""
    places = np.tile(positions, (3, 1))
    saved = 0
    for span in spans:
        inside = (positions >= span.start) & (positions < span.end)
        rows, columns = np.divmod(positions[inside] - span.start, span.grid[1])
        places[:, inside] = np.stack([np.zeros_like(rows), rows, columns]) + span.start - saved
        saved += span.end - span.start - max(span.grid)
        after = positions >= span.end
        places[:, after] = positions[after] - saved
    return places
