"""CoMMA and its parent MIL-NCE: the models, loss, metrics and data of narration_grounding.py."""
