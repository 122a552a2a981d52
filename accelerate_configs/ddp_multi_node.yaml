# DDP across machines, which must share --output_dir. Run the same command on each, with its own rank:
#   accelerate launch --config_file accelerate_configs/ddp_multi_node.yaml \
#     --num_machines 2 --num_processes 16 --machine_rank RANK --main_process_ip FIRST_MACHINE recipes/TASK.py ...
# slurm.sh fills these four in. As they stand below, they try the set-up on this machine alone.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2  # over all machines
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500  # the other machines must be able to reach it
rdzv_backend: static
same_network: true
mixed_precision: bf16
