# The flags of LOCA's train.py. common/engine/original_flags.py explains the sections.
shared: [backbone, reduction, image_size, epochs, lr, backbone_lr, lr_drop, weight_decay, batch_size,
  dropout, num_workers, max_grad_norm, aux_weight, zero_shot, pre_norm]
accepted:
  data_path: --data
  swav_backbone: --backbone swav
  num_enc_layers: --encoder_layers
  num_ope_iterative_steps: --adaptation_steps
  emb_dim: --width
  num_heads: --heads
  kernel_dim: --kernel
  num_objects: --num_exemplars
  tiling_p: --tiling
replaced:
  model_name: a run has one folder, so use `--output_dir runs/{}`
  model_path: remove it, as --output_dir names the run's whole folder
  resume_training: remove it, as the same command resumes
