# The flags of VLTVG's training scripts. common/engine/original_flags.py explains the sections.
shared: [lr, batch_size, weight_decay, epochs, lr_drop, freeze_epochs, backbone, dilation, dropout,
  pre_norm, dataset, output_dir, seed, start_epoch, num_workers, config]
accepted:
  lr_backbone: --backbone_lr
  lr_vis_enc: --encoder_lr
  lr_bert: --bert_lr
  clip_max_norm: --max_grad_norm
  checkpoint_step: --keep_every_epochs
  load_weights_path: --detr
  position_embedding: --positions
  enc_layers: --encoder_layers
  dim_feedforward: --feedforward
  hidden_dim: --width
  nheads: --heads
  bert_model: --text_encoder
  bert_output_layers: --text_layers
  max_query_len: --max_tokens
  no_aux_loss: --aux_loss false
  box_xyxy: --corner_output
  bbox_loss_coef: --l1_weight
  giou_loss_coef: --giou_weight
  test_split: --split
  img_size: --image_size
  eval: --mode eval
  batch_size_val: --eval_batch_size
  batch_size_test: --eval_batch_size
replaced:
  checkpoint_latest: remove it, as the newest checkpoints are always kept
  checkpoint_best: remove it, as best/ is always written
  freeze_modules: modules have other names, so use `--freeze backbone encoder bert` or some of these
  freeze_param_names: give --freeze the names that model.safetensors has
  freeze_losses: remove it, as it had no effect
  dec_layers: it only chose which losses count; for the decoder's depth use `--decoder_stages {}`
  num_queries: remove it, as it had no effect
  bert_token_mode: remove it, as the tokenizer is that of --text_encoder
  bert_output_dim: remove it, as the width is read from --text_encoder
  loss_loc: remove it, as there is one box loss
  other_loss_coefs: remove it, as the loss has only --l1_weight and --giou_weight
  data_root: use `--image_root {}`
  split_root: use `--data {}`
  cache_images: remove it, as it had no effect
  save_pred_path: remove it, as --mode eval writes predictions.jsonl to --output_dir
  device: remove it, and give `accelerate launch` a --config_file
  resume: the same command resumes our own runs; to go on from that file use `--weights {} --with_optimizer`
  pin_memory: remove it, as memory is always pinned on a GPU
  collate_fn: remove it, as it had no effect
  train_transforms: set --crop, --flip, --jitter, --scale and --shift instead
  test_transforms: remove it, as evaluation only resizes to --image_size
  enable_batch_accum: use `--gradient_accumulation_steps 2`
  world_size: remove it, and give `accelerate launch` --num_processes {}
  dist_url: remove it, and give `accelerate launch` --main_process_ip and --main_process_port
  polaris_nodes: remove it, and give `accelerate launch` --num_machines {}
  model_config: set --decoder_stages, --decoder_heads, --decoder_feedforward and the --verification options instead
  steps: it capped each epoch; for the whole run's length use `--max_steps {}`
  deepspeed: remove it, and give `accelerate launch` --config_file accelerate_configs/deepspeed_zero2.yaml
  deepspeed_config: remove it, and give `accelerate launch` --use_deepspeed --deepspeed_config_file {}
is_config: '\A.*\.py\n'
configs:
  '(?s)\A(?=.*(R101|resnet101))(?=.*(_flickr\.py|dataset\s*=\s*.flickr))': flickr30k_r101
  '_flickr\.py|dataset\s*=\s*.flickr': flickr30k
  '(?s)\A(?=.*(R101|resnet101))(?=.*(gref_umd\.py|dataset\s*=\s*.gref_umd))': refcocog_umd_r101
  'gref_umd\.py|dataset\s*=\s*.gref_umd': refcocog_umd
  '(?s)\A(?=.*(R101|resnet101))(?=.*(gref\.py|dataset\s*=\s*.gref))': refcocog_google_r101
  'gref\.py|dataset\s*=\s*.gref': refcocog_google
  '(?s)\A(?=.*(R101|resnet101))(?=.*(unc\+\.py|dataset\s*=\s*.unc\+))': refcoco_plus_r101
  'unc\+\.py|dataset\s*=\s*.unc\+': refcoco_plus
  '(?s)\A(?=.*(R101|resnet101))(?=.*(unc\.py|dataset\s*=\s*.unc))': refcoco_r101
  'unc\.py|dataset\s*=\s*.unc': refcoco
  '(?s)\A(?=.*(R101|resnet101))(?=.*(referit\.py|dataset\s*=\s*.referit))': referit_r101
  'referit\.py|dataset\s*=\s*.referit': referit
  '': refcocog_google  # the script's default dataset
