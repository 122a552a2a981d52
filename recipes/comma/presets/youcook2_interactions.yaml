# python recipes/narration_grounding.py --config youcook2_interactions --data YouCook2/ --weights RUN/best
# The pointing game exactly as CoMMA's released code scores it.
mode: eval
split: val
scores: pointing
pointing_protocol: released
