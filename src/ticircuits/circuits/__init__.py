from ticircuits.circuits.scores import head_scores
