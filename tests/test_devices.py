"""Training and the analyses keep CUDA's rules. tests/training/test_cuda.py needs a real GPU."""

import inspect
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import QUICK, quick
from mock_cuda import mock_cuda
from tiny_language import save_language_model

import ticircuits as tic
from ticircuits import circuits
from ticircuits.training import loop

pytestmark = pytest.mark.filterwarnings("ignore::ticircuits.circuits.NoGapWarning")
ROUTES = {"fast": nullcontext, "plain": tic.plain_passes}


@pytest.fixture
def gpu():
    with mock_cuda() as rules:
        yield rules


# The mock itself


def ones(device="cuda"):
    return torch.ones(3, device=device)


NEVER_ALLOWED = {
    "two devices meet": [
        lambda: ones() + ones("cpu"),
        lambda: torch.cat([ones("cpu"), ones()[1:].double()]),
        lambda: ones("cpu").sum().add_(ones().sum()),
        lambda: ones("cpu")[ones() > 0],
        lambda: ones().__setitem__(ones() > 0, ones("cpu")),
        lambda: torch.nn.Linear(3, 1).to("cuda")(ones().cpu()),
        lambda: torch.autograd.grad((x := ones().requires_grad_()).sum(), x)[0] * ones("cpu"),
    ],
    "another device": [
        lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
        lambda: ones("cpu").normal_(generator=torch.Generator("cuda")),
    ],
    "NumPy": [lambda: ones().numpy(), lambda: np.asarray(ones("cpu").to(ones()))],
}
NOT_IN_A_GRAPH = {
    "waits": [
        lambda: ones().sum().item(),
        lambda: bool(ones().any()),
        lambda: ones()[ones() > 0],
    ],
    "copies": [
        lambda: torch.tensor([1, 2], device="cuda"),
        lambda: ones().cpu(),
        lambda: ones().copy_(ones("cpu")),
        lambda: ones()[[0, 2]],
    ],
}


@pytest.mark.parametrize("rule", NEVER_ALLOWED)
def test_the_mock_refuses_what_cuda_refuses(gpu, rule):
    for call in NEVER_ALLOWED[rule]:
        with pytest.raises(pytest.fail.Exception, match=rule):
            call()


@pytest.mark.parametrize("rule", NOT_IN_A_GRAPH)
def test_the_mock_refuses_more_while_a_graph_is_captured(gpu, rule):
    for call in NOT_IN_A_GRAPH[rule]:
        call()
        with torch.cuda.graph(None), pytest.raises(pytest.fail.Exception, match=rule):
            call()


def test_the_mock_allows_what_cuda_allows(gpu):
    assert (ones() * torch.tensor(2.0)).is_cuda
    assert ones()[torch.tensor([0, 2])].is_cuda
    assert torch.rand(3, device="cuda", generator=torch.Generator("cuda")).is_cuda
    assert ones().cpu().numpy().tolist() == [1, 1, 1]


# Training


@pytest.mark.parametrize(
    "name",
    ["iwl", "icl", "icl-far", "mixture", "classification", "regression", "regression-linear"],
)
def test_a_run_is_trained_resumed_loaded_and_evaluated(gpu, name, tmp_path, monkeypatch):
    def interrupt(run):
        if (tmp_path / "resume.safetensors").exists():
            raise KeyboardInterrupt
        return 0

    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", -1)
    with pytest.raises(KeyboardInterrupt):
        quick(name, device="cuda", out=tmp_path, record=interrupt)
    quick(name, device="cuda", out=tmp_path, record=lambda run: 0, resume=True)
    assert gpu.n_graphs >= 2
    run = tic.load(tmp_path, device="cuda")
    assert run.at_step(3).model(run.episodes(2).tokens).is_cuda
    for route in ROUTES.values():
        with route():
            tic.evaluate(run, 2).by_group()


@pytest.mark.parametrize("route", ROUTES)
def test_a_clamped_run_is_trained_loaded_and_fine_tuned(gpu, route, tmp_path):
    hooks = [circuits.clamp_to_previous_token(0, 0)]
    with ROUTES[route]():
        quick(device="cuda", hooks=hooks, out=tmp_path)
        start = tic.load(tmp_path, device="cuda", hooks=hooks)
        tuned = tic.train("icl", start=start, steps=1, records=1, device="cuda", progress=False)
    assert tuned.model.W_U.is_cuda


def test_a_sweep_shares_the_gpu(gpu, tmp_path):
    sweep = tic.sweep("iwl", seeds=2, out=tmp_path, device="cuda", progress=False, **QUICK)
    assert sweep.failures.empty
    assert gpu.n_graphs == 2


def test_items_may_be_on_the_gpu(gpu):
    vectors = torch.rand(40, 6, generator=torch.Generator().manual_seed(0)).to("cuda")
    assert quick(items=vectors, device="cuda").model.W_U.is_cuda


def test_a_model_is_compared_with_the_reference_learners(gpu):
    run = quick("regression", device="cuda")
    tic.reference.fit(run)
    tic.reference.compare(run, contexts=2)
    tic.reference.by_layer(run, 100)


def test_a_report_is_written(gpu, tmp_path):
    assert tic.report(quick(device="cuda"), tmp_path / "report.html").exists()


# Analyses


class Tour:
    """Stands for `circuits`, and notes the functions that were used."""

    def __init__(self):
        self.visited = set()

    def __getattr__(self, name):
        self.visited.add(name)
        return getattr(circuits, name)


def look(tour, model, clean):
    outputs, _ = tour.forward(model, clean, {("z", 0): lambda z: z / 2}, keep=[("pattern", 1)])
    for metric in (tour.accuracy, tour.margin, tour.output):
        metric(outputs, clean.to(outputs.device))
    if clean.foils is not None:
        tour.measure(model, clean, tour.kl_from(model, clean))
        tour.probability_difference(outputs, clean)
    tour.measure(model, clean)
    tour.per_episode(model, clean)
    tour.activations(model, clean, "z", 1)
    tour.written_by(model, clean, (1, 0))
    tour.attention(model, clean)
    tour.attention_by_role(model, clean)
    tour.previous_token_scores(model, clean)
    tour.contributions(model, clean)
    tour.direct_attribution(model, clean)


def read_weights(tour, model):
    tour.composition_scores(model)
    tour.ov_circuit(model, (1, 0))
    tour.qk_circuit(model, (1, 0), through=(0, 0))
    halves = {"front": slice(0, 4), "back": slice(4, 8)}
    tour.ov_blocks(model, halves)
    tour.qk_blocks(model, (0, 0), halves)


def ablate(tour, model, clean):
    for method in ("zero", "mean", "resample"):
        tour.essential_heads(tour.ablate_each(model, clean, method))
    with tour.ablate(model, [(0, 0)], "resample", clean, role="query"):
        tour.measure(model, clean)
    with tour.keep_only(model, [(0, 0), (1, 1)], "mean", clean):
        tour.measure(model, clean)
    tour.keep_each(model, clean, [(0, 0)])
    tour.ablate_each_index(model, clean)
    tour.essential_set(model, clean)
    tour.shapley_values(model, clean)


def patch(tour, model, clean, corrupt):
    for site, by in [("z", None), ("k", "role"), ("pattern", None), ("resid_pre", "position")]:
        tour.patch(model, clean, corrupt, site, by)
    tour.patch_together(model, clean, corrupt, "v", layers=[1], roles=["query"])
    tour.attribution_patch(model, clean, corrupt)
    tour.attribution_agreement(model, clean, corrupt, by=None)
    tour.patch_paths(model, clean, corrupt, senders=[(0, 0)], inputs=["k"])


def find_circuits(tour, model, clean, corrupt, folder):
    tour.score_edges(model, clean, steps=1, by="role")
    tour.edge_agreement(model, clean, corrupt, steps=1, top=3)
    guess = tour.make_circuit(
        model, [("embed", (1, 0), "v", "query"), ((1, 0), "output", "readout")]
    )
    for baseline in ("zero", "mean", "resample", corrupt):
        tour.circuit_agreement(tour.run_circuit(model, clean, guess, baseline))
    tour.find_circuit(model, clean, metric="output", corrupt=corrupt, size=3, budget=4)
    found = tour.find_circuit(model, clean, metric="output", by="role", budget=20)
    tour.compare_circuits(tour.load_circuit(found.save(folder / "circuit.json")), found)


def probe(tour, model, clean):
    values = np.arange(len(clean), dtype=float)
    tour.site_vectors(model, clean)
    tour.pca(model, clean)
    tour.probe(model, clean, values=values)
    tour.steer(model, clean, tour.find_direction(model, clean, values=values), strengths=[-1, 1])
    tour.running_answers(model, clean)
    tour.similarity({"one": (model, clean), "other": (model, clean)})


def analyse(tour, model, clean, corrupt, folder):
    """All that applies to any episodes."""
    look(tour, model, clean)
    read_weights(tour, model)
    ablate(tour, model, clean)
    patch(tour, model, clean, corrupt)
    find_circuits(tour, model, clean, corrupt, folder)
    probe(tour, model, clean)


def analyse_the_task(tour, model, adjacent, every):
    """All that needs the episodes of our tasks."""
    for counterfactual in (tour.flip_links, tour.flip_matching_label, tour.flip_mirrored_label):
        tour.measure(model, counterfactual(adjacent))
    for changed in (
        tour.reverse_query(every),
        tour.replace_item(every),
        tour.break_link(every, "BC"),
    ):
        tour.measure(model, changed)
    for divided in (every.by_part(), every.by_item(), every.by_hops(), every.by_link()):
        tour.attention_by_role(model, divided)
    tour.head_scores(model, adjacent)
    tour.induction_scores(model, adjacent)
    tour.mirror_scores(model, adjacent)
    tour.item_ranks(model, every)
    tour.interchange(model, every, steps=1)


@pytest.mark.parametrize(("name", "episodes_on"), [("classification", "cuda"), ("icl", "cpu")])
@pytest.mark.parametrize("route", ROUTES)
def test_every_analysis_of_our_model(gpu, name, route, episodes_on, tmp_path):
    tour = Tour()
    run = quick(name, n_items=4, device="cuda")
    clean = run.episodes(12, "adjacent").to(episodes_on)
    with ROUTES[route]():
        analyse(tour, run.model, clean, tour.flip_links(clean), tmp_path)
        analyse_the_task(tour, run.model, clean, run.episodes(48).to(episodes_on))
        tour.residual_blocks(run.model)
        with run.model.hooks([tour.clamp_to_previous_token(0, 0)]):
            tour.measure(run.model, clean)
    functions = {name for name in circuits.__all__ if inspect.isfunction(getattr(circuits, name))}
    need_classes = {"kl_from", "probability_difference"} if name == "icl" else set()
    assert tour.visited == functions - need_classes


def test_a_metric_takes_the_outputs_of_forward_with_episodes_on_the_cpu(gpu):
    run = tic.load("icl", device="cuda")
    episodes = run.episodes(2).to("cpu")
    margins = circuits.margin(circuits.forward(run.model, episodes)[0], episodes)
    assert torch.allclose(margins, circuits.per_episode(run.model, episodes, "margin"), atol=1e-4)


@pytest.fixture(scope="module")
def gpt2_folder(tmp_path_factory):
    return save_language_model("gpt2", tmp_path_factory.mktemp("gpt2"))


@pytest.mark.parametrize("episodes_on", ["cuda", "cpu"])
@pytest.mark.parametrize("route", ROUTES)
def test_every_analysis_of_a_language_model(gpu, route, episodes_on, gpt2_folder, tmp_path):
    lm = tic.language_model(gpt2_folder, device="cuda")

    def uneven_prompts(verb, targets, foils):
        words = (" nine", " eight", " seven", " six")
        prompts = [f"{word * length} {verb}:" for word in words for length in (1, 2, 4)]
        episodes = tic.Episodes.from_text(lm, prompts, targets, foils, {"verb": verb})
        return episodes.to(episodes_on)

    answers = [" yes", " no", " true", " false"] * 3
    clean = uneven_prompts("beats", answers, answers[::-1])
    corrupt = uneven_prompts("true", answers[::-1], answers)
    adjacent = lm.episodes(6, "adjacent", n_items=4).to(episodes_on)
    with ROUTES[route]():
        analyse(circuits, lm.model, clean, corrupt, tmp_path)
        analyse_the_task(circuits, lm.model, adjacent, lm.episodes(48, n_items=4).to(episodes_on))
        tic.evaluate(lm, 1, n_items=4).by_group()


def test_another_default_device_is_refused_by_name(icl):
    episodes = icl.episodes(2)
    for call in (lambda: icl.episodes(2), lambda: circuits.measure(icl.model, episodes), quick):
        with torch.device("meta"), pytest.raises(tic.InputError, match="set_default_device"):
            call()
