"""Analyses of a model on episodes. Each returns a labelled table that `viz.plot` can draw."""

from ticircuits.circuits.edges.circuit import Circuit, load_circuit
from ticircuits.circuits.edges.comparison import compare_circuits
from ticircuits.circuits.edges.discovery import find_circuit
from ticircuits.circuits.edges.evidence import circuit_agreement
from ticircuits.circuits.edges.paths import patch_paths
from ticircuits.circuits.edges.running import make_circuit, run_circuit
from ticircuits.circuits.edges.scoring import edge_agreement, score_edges
from ticircuits.circuits.intervening.ablation import (
    ablate,
    ablate_each,
    ablate_each_index,
    essential_heads,
    essential_set,
    keep_each,
    keep_only,
)
from ticircuits.circuits.intervening.clamps import clamp_to_previous_token
from ticircuits.circuits.intervening.patch_tables import NoGapWarning
from ticircuits.circuits.intervening.patching import (
    attribution_agreement,
    attribution_patch,
    patch,
    patch_together,
)
from ticircuits.circuits.intervening.shapley import shapley_values
from ticircuits.circuits.looking.attribution import contributions, direct_attribution
from ticircuits.circuits.looking.scores import (
    attention,
    attention_by_role,
    head_scores,
    induction_scores,
    mirror_scores,
    previous_token_scores,
)
from ticircuits.circuits.looking.weights import (
    composition_scores,
    ov_blocks,
    ov_circuit,
    qk_blocks,
    qk_circuit,
    residual_blocks,
)
from ticircuits.circuits.metrics import accuracy, margin, output
from ticircuits.circuits.nodes import MLP, Head
from ticircuits.circuits.representations.causal import interchange
from ticircuits.circuits.representations.geometry import (
    find_direction,
    pca,
    probe,
    site_vectors,
    steer,
)
from ticircuits.circuits.representations.layers import item_ranks, running_answers, similarity
from ticircuits.circuits.running import activations, forward, measure, per_episode, written_by
from ticircuits.tasks.counterfactuals import (
    break_link,
    flip_links,
    flip_matching_label,
    flip_mirrored_label,
    replace_item,
    reverse_query,
)

__all__ = [
    "MLP",
    "Circuit",
    "Head",
    "NoGapWarning",
    "ablate",
    "ablate_each",
    "ablate_each_index",
    "accuracy",
    "activations",
    "attention",
    "attention_by_role",
    "attribution_agreement",
    "attribution_patch",
    "break_link",
    "circuit_agreement",
    "clamp_to_previous_token",
    "compare_circuits",
    "composition_scores",
    "contributions",
    "direct_attribution",
    "edge_agreement",
    "essential_heads",
    "essential_set",
    "find_circuit",
    "find_direction",
    "flip_links",
    "flip_matching_label",
    "flip_mirrored_label",
    "forward",
    "head_scores",
    "induction_scores",
    "interchange",
    "item_ranks",
    "keep_each",
    "keep_only",
    "load_circuit",
    "make_circuit",
    "margin",
    "measure",
    "mirror_scores",
    "output",
    "ov_blocks",
    "ov_circuit",
    "patch",
    "patch_paths",
    "patch_together",
    "pca",
    "per_episode",
    "previous_token_scores",
    "probe",
    "qk_blocks",
    "qk_circuit",
    "replace_item",
    "residual_blocks",
    "reverse_query",
    "run_circuit",
    "running_answers",
    "score_edges",
    "shapley_values",
    "similarity",
    "site_vectors",
    "steer",
    "written_by",
]
