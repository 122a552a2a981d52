# python recipes/narration_grounding.py --config retrieval --data YouCook2/ --weights s3d_howto100m.pth
# Zero-shot retrieval on YouCook2 or MSR-VTT as MIL-NCE's authors score it, at the public weights' best frame rate.
mode: eval
scores: retrieval
max_words: 30
num_frames: 32
fps: 10
eval_windows: 10
eval_batch_size: 2
