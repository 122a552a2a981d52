"""The command lines of the five scripts that the recipes replace."""

import dataclasses
import importlib
import re

import pytest

from common.config import parse_options
from common.engine.original_flags import read_table
from common.errors import UserError

FLAGS = {
    "object_counting": """
        model_path model_name max_grad_norm data_path backbone swav_backbone reduction
        image_size num_enc_layers num_ope_iterative_steps emb_dim num_heads kernel_dim
        num_objects epochs resume_training lr backbone_lr lr_drop weight_decay batch_size
        dropout num_workers aux_weight tiling_p zero_shot pre_norm
    """,
    "visual_grounding": """
        local_rank deepspeed deepspeed_config config steps checkpoint_step lr lr_backbone
        lr_vis_enc lr_bert batch_size weight_decay epochs lr_drop clip_max_norm
        checkpoint_latest checkpoint_best load_weights_path freeze_modules freeze_param_names
        freeze_epochs freeze_losses backbone dilation position_embedding enc_layers dec_layers
        dim_feedforward hidden_dim dropout nheads num_queries pre_norm bert_model
        bert_token_mode bert_output_dim bert_output_layers max_query_len no_aux_loss loss_loc
        box_xyxy bbox_loss_coef giou_loss_coef other_loss_coefs data_root split_root dataset
        test_split img_size cache_images output_dir save_pred_path device seed resume
        start_epoch eval num_workers pin_memory collate_fn batch_size_val batch_size_test
        train_transforms test_transforms enable_batch_accum world_size dist_url model_config
        polaris_nodes
    """,
    "depth_estimation": """
        epoch exp_opts log_dir name save_freq test_freq log_freq visual_freq pretrained_path
        start_epoch local_rank seed batch_size num_workers disable_compute_flops metric_name
        metric_source best_compute
    """,
    "action_recognition": """
        bs modality val_interval save_interval resume checkpoint resume_all checkpoint_r dataset
        num_frames img_size evaluation temporal_augmentation imagenet_pretrained model
        model_size fusion num_mem_token set_loss_mask set_loss_label use_gradient_modulation
        modulation_ratio rgb_dir depth_dir ir_dir skeleton_dir nwucla_dir uwa3d_dir start_epoch
        end_epoch early_stop_patience lr wd eval_bs num_workers no_pin_memory seed log_interval
        gpu_devices debug eval_untrained log_dir save checkpoint_d checkpoint_i checkpoint_s
        use_neptune local_rank sync_bn channels-last opt-level keep-batchnorm-fp32 loss-scale
    """,
    "narration_grounding": """
        num_thread_reader num_class n_display train_csv video_path caption_root checkpoint_root
        checkpoint_eval log_root eval_video_root checkpoint_dir youcook2_annotations_path
        interactions_annotations_path interactions_segments_path optimizer pretrained_path
        weight_init num_candidates batch_size num_windows_test batch_size_val momemtum
        num_frames video_size crop_only centercrop random_flip verbose warmup_steps min_time
        dist_url word2vec_path fps cudnn_benchmark epochs start-epoch lr momentum resume
        evaluate pretrained pin_memory world-size rank dist-file dist-url dist-backend seed gpu
        multiprocessing-distributed
    """,
}
# A usual command, and the same after following its error, with some of the options that it gives.
COMMANDS = {
    "object_counting": (
        "--model_name=loca --data_path=d --model_path=m --swav_backbone --emb_dim=128 --pre_norm",
        "--output_dir runs/loca --data_path=d --swav_backbone --emb_dim=128 --pre_norm",
        {"data": "d", "backbone": "swav", "width": 128},
    ),
    "visual_grounding": (
        "--local_rank=0 --split_root s --data_root i --lr_bert 2e-5 --no_aux_loss --pin_memory",
        "--local_rank=0 --data s --image_root i --lr_bert 2e-5 --no_aux_loss",
        {"bert_lr": 2e-5, "aux_loss": False},
    ),
    "depth_estimation": (
        "--local-rank 0 --name m2 --epoch 20 --save_freq 5 --test_freq 2 --data d",
        "--local-rank 0 --output_dir runs/m2 --epoch 20 --save_freq 5 --test_freq 2 --data d",
        {"epochs": 20, "keep_every_epochs": 5, "eval_every_epochs": 2, "save_every": None},
    ),
    "action_recognition": (
        "--nwucla_dir d --bs 8 --wd 0.1 --checkpoint_r a --checkpoint_d b --channels-last False",
        "--data d --batch_size 8 --wd 0.1 --checkpoint_r a --checkpoint_d b --channels-last False",
        {"weight_decay": 0.1, "warm_start": ["a", "b"], "channels_last": False},
    ),
    "narration_grounding": (
        "--train_csv t.csv --random_flip 0 --num_class 256 --checkpoint_dir c --pin_memory",
        "--train_csv t.csv --random_flip 0 --num_class 256 --output_dir runs/c",
        {"data": "t.csv", "flip": False, "width": 256},
    ),
}


def parse(name, command):
    recipe = importlib.import_module(f"recipes.{name}")
    return parse_options(recipe.Options, recipe.PRESETS, command.split())


@pytest.mark.parametrize("name", FLAGS)
def test_every_flag_is_covered_once_by_words_that_exist(name):
    recipe = importlib.import_module(f"recipes.{name}")
    table = read_table(recipe.PRESETS)
    ours = {field.name for field in dataclasses.fields(recipe.Options)}
    theirs = set(FLAGS[name].split()) - {"local_rank"}
    assert sorted([*table["shared"], *table["accepted"], *table["replaced"]]) == sorted(theirs)
    assert {flag for flag in theirs if flag.replace("-", "_") in ours} == set(table["shared"])

    advice = [*table["accepted"].values(), *table["replaced"].values()]
    for_the_script = " ".join(words.partition("`accelerate launch`")[0] for words in advice)
    assert set(re.findall(r"--(\w+)", for_the_script)) - ours <= theirs
    assert all(
        (recipe.PRESETS / f"{preset}.yaml").is_file() for preset in table["configs"].values()
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_one_error_is_enough_to_mend_a_command(name):
    original, mended, values = COMMANDS[name]
    with pytest.raises(UserError) as error:
        parse(name, original)

    def flags(command):
        return set(re.findall(r"--[\w-]+", command))

    assert set(re.findall(r"(--[\w-]+): ", str(error.value))) == flags(original) - flags(mended)
    assert flags(mended) - flags(original) <= flags(str(error.value))
    assert parse(name, mended).as_dict().items() >= values.items()


@pytest.mark.parametrize(
    ("name", "flag", "file", "text", "preset"),
    [
        ("visual_grounding", "--config", "VLTVG_R50_gref.py", None, "refcocog_google"),
        ("visual_grounding", "--config", "VLTVG_R101_unc+.py", None, "refcoco_plus_r101"),
        ("visual_grounding", "--config", "a.py", "dataset='gref_umd'\nexit(3)", "refcocog_umd"),
        (
            "depth_estimation",
            "--exp_opts",
            "monodepth2-res18_192_kitti_S.yaml",
            None,
            "toolbox_stereo",
        ),
        ("depth_estimation", "--exp_opts", "HRDepth/train/a.yaml", None, "hr_depth"),
        ("depth_estimation", "--exp_opts", "SDFA-Net/train/a.yaml", None, "sdfa_net"),
        ("depth_estimation", "--config", "mine.yaml", "train_dataset:\n  type: x", "toolbox_mono"),
    ],
)
def test_an_original_config_gets_its_presets_name(name, flag, file, text, preset, tmp_path):
    if text is not None:
        (tmp_path / file).write_text(text)
    with pytest.raises(UserError, match=f"use --config {preset},"):
        parse(name, f"{flag} {tmp_path / file}")


def test_a_mistake_in_a_config_of_ours_keeps_its_own_error(tmp_path):
    (tmp_path / "my_sdfa.yaml").write_text("extends: sdfa_net\nlrr: 1\n")
    with pytest.raises(UserError, match="line 2: unknown option lrr"):
        parse("depth_estimation", f"--config {tmp_path / 'my_sdfa.yaml'}")
