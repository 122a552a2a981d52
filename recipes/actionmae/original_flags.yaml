# The flags of ActionMAE's train_val script. common/engine/original_flags.py explains the sections.
shared: [num_frames, temporal_augmentation, model, fusion, start_epoch, lr, num_workers, seed, debug,
  channels-last]
accepted:
  img_size: --image_size
  imagenet_pretrained: --pretrained_backbone
  model_size: --size
  num_mem_token: --memory_tokens
  set_loss_mask: --mask_weight
  set_loss_label: --label_weight
  end_epoch: --epochs
  wd: --weight_decay
  eval_bs: --eval_batch_size
  log_interval: --log_every
  val_interval: --eval_every_epochs
  save_interval: --keep_every_epochs
  eval_untrained: --eval_first
  checkpoint: --weights
  resume_all: --with_optimizer
  checkpoint_r: --warm_start
  checkpoint_d: --warm_start
  checkpoint_i: --warm_start
  checkpoint_s: --warm_start
  sync_bn: --sync_batchnorm
replaced:
  dataset: name the preset of {} with --config, which is ntu60, ntu120, nw_ucla or uwa3d
  modality: give the names of {} apart, as in `--modalities rgb depth`
  evaluation: the name has the dataset too, as in `--protocol ntu60_{}`
  use_gradient_modulation: use `--modulation 1`
  modulation_ratio: use `--modulation {}`
  rgb_dir: give --data the folder that holds {} and the other modalities
  depth_dir: give --data the folder that holds {} and the other modalities
  ir_dir: give --data the folder that holds {} and the other modalities
  skeleton_dir: give --data the folder that holds {} and the other modalities
  nwucla_dir: use `--data {}`
  uwa3d_dir: use `--data {}`
  early_stop_patience: it counts evaluations here, so use `--patience {}`, and for -1 nothing
  bs: it was one GPU's, so use `--batch_size {}` times your GPUs
  no_pin_memory: remove it, as memory is always pinned on a GPU
  gpu_devices: remove it, and give `accelerate launch` --gpu_ids
  log_dir: use `--output_dir {}`
  save: remove it, as --output_dir holds the checkpoints
  resume: remove it, as --weights loads a checkpoint and the same command resumes
  use_neptune: Accelerate has no such tracker, so use `--log_with mlflow` or wandb
  opt-level: remove it, and give `accelerate launch` --mixed_precision fp16 or bf16
  keep-batchnorm-fp32: remove it, as weights always stay in fp32
  loss-scale: remove it, as fp16's loss scale adapts itself
