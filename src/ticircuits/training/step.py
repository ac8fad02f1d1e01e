"""One training step: draw a batch, descend. Nothing in it waits for the device."""

import statistics
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.model import choose_forward, fast_forward, has_hooks
from ticircuits.model.predict import for_model
from ticircuits.run import Run
from ticircuits.runtime import generator, reuse_freed_memory
from ticircuits.tasks import AnyBatch, Sampler, SamplerWorld, correctness, draw_batch
from ticircuits.training.losses import LOSSES
from ticircuits.training.optimiser import Optimiser, learning_rate
from ticircuits.training.tally import Tally

Descend = Callable[[AnyBatch], Float[Tensor, "2"]]
_FLOATS_A_DRAW = 2**21
_LAST_BATCHES = 9


class Batches:
    """The batch of any step, as a function of the seed. Many steps are drawn in one call.

    A run that trains on several sizes has a world for each, and its steps go round them.
    """

    def __init__(self, run: Run, sampler: Sampler) -> None:
        config, device, filler = run.config, run.model.W_U.device, run.experience.filler
        sizes = (config.asking(vars(task)) for task in config.training_tasks)
        self._worlds = [SamplerWorld(size, run.items, device, filler=filler) for size in sizes]
        self._sampler = sampler
        floats = config.sampler.contexts * config.n_tokens * config.d_content
        self._steps_a_draw = max(1, min(64, _FLOATS_A_DRAW // floats) // len(self._worlds))
        self._drawn: dict[int, tuple[int, AnyBatch]] = {}
        turns = torch.arange(self._steps_a_draw, device=device)
        self._turns = turns.repeat_interleave(config.sampler.contexts)  # of a draw's contexts
        self.tally = Tally(config, run.sampler_name is None, device)

    def __getitem__(self, step: int) -> AnyBatch:
        turn, which = divmod(step, len(self._worlds))
        world, (draw, offset) = self._worlds[which], divmod(turn, self._steps_a_draw)
        size = world.config.sampler.contexts
        if which not in self._drawn or self._drawn[which][0] != draw:
            world.step_stride = len(self._worlds)
            world.first_step = step - offset * world.step_stride
            stream = draw * len(self._worlds) + which
            random = generator(world.config.seed, "batches", stream, world.device)
            batch = draw_batch(self._sampler, world, size * self._steps_a_draw, random)
            self.tally.add(batch, world, world.first_step + self._turns * world.step_stride)
            self._drawn[which] = draw, batch
        return self._drawn[which][1][offset * size : (offset + 1) * size]


@torch.no_grad()
def typical_loss(run: Run, sampler: Sampler) -> float:
    """On new training batches. A median, since deep linear attention has rare huge losses."""
    batches, first = Batches(run, sampler), run.config.training.steps
    last = [for_model(run.model, batches[first + index]) for index in range(_LAST_BATCHES)]
    forward, loss = choose_forward(run.model, last[0]), LOSSES[run.config.rules.loss]
    return statistics.median(loss(forward(run.model, batch), batch)[0].item() for batch in last)


class Stepper:
    """`stepper(n)` takes step n, and returns its loss and accuracy on the device."""

    def __init__(self, run: Run, batches: Batches, optimiser: Optimiser) -> None:
        self.model, self.batches, self.optimiser = run.model, batches, optimiser
        self._loss = LOSSES[run.config.rules.loss]
        self._lr = run.model.W_U.new_zeros(())
        self._replays: dict[tuple[torch.Size, ...], Descend] = {}
        self.choose_route(0)
        reuse_freed_memory()

    def choose_route(self, step: int) -> None:
        """At the start, and whenever the user's code has had the model in its hands."""
        self.forward = choose_forward(self.model, self.batches[step])
        # A user's hook is Python that must run at every step, which a replay would skip.
        is_fast = self.forward is fast_forward and not has_hooks(self.model)
        self._use_graph = self.model.W_U.is_cuda and is_fast

    def __call__(self, step: int) -> Float[Tensor, "2"]:
        batch = self.batches[step]
        self._lr.fill_(learning_rate(self.optimiser.settings, step))
        if not self._use_graph:
            return self._descend(batch)
        shapes = tuple(tensor.shape for tensor in batch.tensors().values())
        with torch.cuda.device(self._lr.device):
            if shapes not in self._replays:
                self._replays[shapes] = self._capture(batch)
            return self._replays[shapes](batch)

    def close(self) -> None:
        """Free the graphs now. An error's traceback would keep them, and their memory."""
        self._replays.clear()

    @torch.enable_grad()
    def _descend(self, batch: AnyBatch) -> Float[Tensor, "2"]:
        loss, margins = self._loss(self.forward(self.model, batch), batch)
        parameters = list(self.optimiser.parameters.values())
        self.optimiser.step(torch.autograd.grad(loss, parameters, materialize_grads=True), self._lr)
        return torch.stack([loss.detach(), correctness(margins).mean()])

    def _capture(self, example: AnyBatch) -> Descend:
        """Record the step as a CUDA graph: launching its small kernels costs more than they do."""
        inputs = example.map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
        state = [*self.optimiser.parameters.values(), *self.optimiser.state.values()]
        before = [tensor.detach().clone() for tensor in state]
        # cuBLAS keeps scratch memory by stream, and runs that overlap must not share it.
        stream, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
        if stream == torch.cuda.default_stream():  # which cannot be recorded
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._descend(inputs)  # libraries set themselves up on first use; undone below
        with torch.cuda.graph(graph, stream=stream):
            result = self._descend(inputs)
        with torch.no_grad():
            torch._foreach_copy_(state, before)

        def replay(batch: AnyBatch) -> Float[Tensor, "2"]:
            for name, slot in inputs.tensors().items():
                slot.copy_(batch.tensors()[name])
            graph.replay()
            return result

        return replay
