# The flags of the SMDE toolbox's trainer. common/engine/original_flags.py explains the sections.
shared: [seed, batch_size, num_workers]
accepted:
  epoch: --epochs
  exp_opts: --config
  log_freq: --log_every
  visual_freq: --picture_every
  save_freq: --keep_every_epochs
  test_freq: --eval_every_epochs
replaced:
  start_epoch: use `--first_epoch {}`, and give --epochs only those that remain
  name: a run has one folder, so use `--output_dir runs/{}`
  log_dir: remove it, as --output_dir names the run's whole folder
  pretrained_path: use `--weights {} --with_optimizer`, and beside --start_epoch only --weights
  disable_compute_flops: remove it, as costs are measured only with --cost_seconds
  metric_name: remove it, as the data decides; --protocol, such as kitti, overrides that
  metric_source: remove it, as every output is scored and gets a best model
  best_compute: remove it, as abs_rel picks the best model; --best_metric names another
# It has the toolbox's keys, or it is absent and named as the toolbox names them.
is_config: '(?m)^(_base|train_dataset|test_dataset|loss_options|model):|\A.*(_kitti|/train/).*ya?ml\n\Z'
configs:
  '(?i)tio.?depth': tio_depth
  '(?i)sdfa': sdfa_net
  '(?i)hr.?depth': hr_depth
  '(?i)diffnet.*(1024|320)': diffnet_large
  '(?i)diffnet': diffnet
  '(?i)packnet': packnet
  '(?i)r.?msfm.?3': r_msfm3
  '(?i)r.?msfm.?6.?x': r_msfm6x
  '(?i)r.?msfm': r_msfm6
  '(?i)fsre': fsre_depth
  '(?i)depth.?hints.*(1024|320)': depth_hints_large
  '(?i)depth.?hints': depth_hints
  '(?i)epc.?depth': epc_depth
  '(?i)fal.?net.*stage.?2': fal_net_stage2
  '(?i)fal.?net': fal_net
  '(?i)ocfd': ocfd_net
  '(?i)manydepth': manydepth
  '(?i)p2net': p2net
  '(?i)edge.?of.?depth': edge_of_depth
  '(?i)monodepth2.*(1024|320)': toolbox_large
  '(?i)monodepth2.*[-_]S[-_.]': toolbox_stereo
  '': toolbox_mono
