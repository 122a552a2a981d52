# The flags of CoMMA's and MIL-NCE's scripts. common/engine/original_flags.py explains the sections.
shared: [caption_root, optimizer, batch_size, num_frames, warmup_steps, min_time, fps, epochs, lr, seed]
accepted:
  train_csv: --data
  video_path: --video_root
  pretrained_path: --encoders
  num_class: --width
  num_candidates: --candidates
  num_windows_test: --eval_windows
  n_display: --log_every
  video_size: --image_size
  random_flip: --flip
  word2vec_path: --word2vec
replaced:
  checkpoint_eval: use `--mode eval --weights {}`, with YouCook2's folder as --data
  evaluate: remove it, as training always evaluates
  checkpoint_dir: a run has one folder, so use `--output_dir runs/{}`
  checkpoint_root: remove it, as --output_dir names the run's whole folder
  log_root: remove it, as --output_dir holds the log
  eval_video_root: use `--eval_data {}`, the folder with YouCook2's videos and annotations
  youcook2_annotations_path: remove it, and keep that file in the folder of --eval_data or --data
  interactions_annotations_path: remove it, and keep that file in the folder of --eval_data or --data
  interactions_segments_path: remove it, and keep that file in the folder of --eval_data or --data
  weight_init: remove it for uniform, and for kaiming_normal give --kaiming_init
  num_thread_reader: it was one machine's, so use `--num_workers {}` divided by its GPUs
  batch_size_val: it was one machine's, so use `--eval_batch_size {}` divided by its GPUs
  momemtum: remove it, as SGD's momentum is 0.9
  momentum: remove it, as SGD's momentum is 0.9
  crop_only: for 1 use `--crop native`, and for 0 --crop square
  centercrop: remove it for 0, and for 1 give --random_crop false
  verbose: remove it, as the log is always written
  cudnn_benchmark: remove it for 1, and for 0 give --deterministic
  start-epoch: remove it, as --weights with --with_optimizer goes on from the checkpoint's step
  resume: remove it, as the same command resumes
  pretrained: remove it, as --encoders names the first weights
  pin_memory: remove it, as memory is always pinned on a GPU
  world-size: remove it, and give `accelerate launch` --num_machines {}
  rank: remove it, and give `accelerate launch` --machine_rank {}
  dist_url: remove it, and give `accelerate launch` --main_process_ip and --main_process_port
  dist-url: remove it, and give `accelerate launch` --main_process_ip and --main_process_port
  dist-file: remove it, and give `accelerate launch` --main_process_ip and --main_process_port
  dist-backend: remove it, as GPUs use NCCL and CPUs gloo
  gpu: remove it, and give `accelerate launch` --gpu_ids {}
  multiprocessing-distributed: remove it, and give `accelerate launch` --config_file accelerate_configs/ddp.yaml
