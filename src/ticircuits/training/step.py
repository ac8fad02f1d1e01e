"""One training step: draw a batch, descend. Nothing in it waits for the device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from ticircuits.errors import InputError
from ticircuits.model import Transformer, can_go_fast, fast_forward, has_hooks, hooked_forward
from ticircuits.runtime import generator, reuse_freed_memory
from ticircuits.tasks import SAMPLERS, AnyBatch, Sampler, World, check_batch
from ticircuits.training.optimiser import Optimiser, learning_rate

Descend = Callable[[AnyBatch], Float[Tensor, "2"]]
_FLOATS_A_DRAW = 2**21


class Batches:
    """The batch of any step, as a function of the seed. Many steps are drawn in one call."""

    def __init__(self, world: World, sampler: Sampler) -> None:
        self._world, self._sampler, config = world, sampler, world.config
        floats = config.sampler.contexts * config.n_tokens * config.d_content
        self._steps_a_draw = max(1, min(64, _FLOATS_A_DRAW // floats))
        self._drawn: dict[int, AnyBatch] = {}

    def __getitem__(self, step: int) -> AnyBatch:
        world, size = self._world, self._world.config.sampler.contexts
        draw, offset = divmod(step, self._steps_a_draw)
        if draw not in self._drawn:
            random = generator(world.config.seed, "batches", draw, world.device)
            batch = self._sampler(world, size * self._steps_a_draw, random)
            if self._sampler not in SAMPLERS.values():
                check_batch(batch, world, size * self._steps_a_draw)
            self._drawn = {draw: batch}
        return self._drawn[draw][offset * size : (offset + 1) * size]


class Stepper:
    """`stepper(n)` takes step n, and returns its loss and accuracy on the device."""

    def __init__(self, model: Transformer, batches: Batches, optimiser: Optimiser) -> None:
        self.model, self.batches, self.optimiser = model, batches, optimiser
        self._forward = fast_forward if can_go_fast(model) else hooked_forward
        self._lr = model.W_U.new_zeros(())
        # A user's hook is Python that must run at every step, which a replay would skip.
        self._use_graph = model.W_U.is_cuda and not has_hooks(model)
        self._replay: Descend | None = None
        reuse_freed_memory()

    def __call__(self, step: int) -> Float[Tensor, "2"]:
        batch = self.batches[step]
        self._lr.fill_(learning_rate(self.optimiser.settings, step))
        if not self._use_graph:
            return self._descend(batch)
        with torch.cuda.device(self._lr.device):
            self._replay = self._replay or self._capture(batch)
            return self._replay(batch)

    @torch.enable_grad()
    def _descend(self, batch: AnyBatch) -> Float[Tensor, "2"]:
        outputs = self._forward(self.model, batch)
        loss = F.mse_loss(outputs, batch.targets)
        parameters = list(self.optimiser.parameters.values())
        self.optimiser.step(torch.autograd.grad(loss, parameters, materialize_grads=True), self._lr)
        return torch.stack([loss.detach(), (outputs.detach() * batch.targets > 0).float().mean()])

    def _capture(self, example: AnyBatch) -> Descend:
        """Record the step as a CUDA graph: launching its small kernels costs more than they do."""
        inputs = example.map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
        state = [*self.optimiser.parameters.values(), *self.optimiser.state.values()]
        before = [tensor.detach().clone() for tensor in state]
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._descend(inputs)  # libraries set themselves up on first use; undone below
        with torch.cuda.graph(graph, stream=stream):
            result = self._descend(inputs)
        with torch.no_grad():
            torch._foreach_copy_(state, before)

        def replay(batch: AnyBatch) -> Float[Tensor, "2"]:
            for slot, tensor in zip(inputs.tensors(), batch.tensors(), strict=True):
                if slot.shape != tensor.shape:
                    raise InputError("A sampler must return the same shapes at every call.")
                slot.copy_(tensor)
            graph.replay()
            return result

        return replay
