"""Each dataset's files, small."""

import io
import json
import pickle
import struct

from PIL import Image

from tests.support.videos import numbered

CAPTIONS = "start,end,text\n0.5,2,peel the onion\n2,4.5,stir the soup\n5,30,serve it\n"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def howto(root, count=4, frames=60):
    write(
        root / "howto100m_videos.csv",
        "video_path\n" + "".join(f"00{n}.mp4\n" for n in range(count)),
    )
    for n in range(count):
        numbered(root / "videos" / f"00{n}.mp4", frames + n)
        write(root / "howto100m_csv" / f"00{n}.csv", CAPTIONS)
    return root


def packed(path, levels):
    images = []
    for level in levels:
        Image.new("L", (40, 40), level).save(buffer := io.BytesIO(), "PNG")
        images.append(buffer.getvalue())
    return write(
        path, struct.pack(f"<{len(images) + 1}Q", len(images), *map(len, images)) + b"".join(images)
    )


def youcook(root):
    notes = [
        {"id": n, "segment": segment, "sentence": f"step {n}"}
        for n, segment in enumerate([[0, 2], [3, 7]])
    ]
    database = {
        name: {"subset": subset, "annotations": notes}
        for name, subset in [("a", "training"), ("b", "validation")]
    }
    write(root / "youcookii_annotations_trainval.json", json.dumps({"database": database}))
    numbered(root / "a.webm", 3, rate=1, codec="libvpx-vp9")
    numbered(root / "validation" / "101" / "b.mp4", 10, rate=1, size=(800, 32), qp="0")
    numbered(root / "validation" / "101" / "b.mkv", 1)
    write(
        root / "final_dataset_segments.pkl", pickle.dumps([("b", 0, 2), ("b", 3, 99), ("b", 8, 9)])
    )
    write(
        root / "final_dataset_annotations.pkl",
        pickle.dumps({"b": {k: (0, 0, k, 9) for k in (1, 3, 5, 7)}}),
    )
    return root


def own_folder(root):
    """Small, rotated and variable-rate videos. Some captions outlast them or are unknown words."""
    numbered(root / "Café 1.MP4", 30, rotation=90)
    write(
        root / "Café 1.srt",
        "1\n00:00:00,000 --> 00:00:02,000\npeel it\n\n2\n00:09:00,000 --> 00:09:02,000\nthe end\n",
    )
    numbered(root / "more" / "v1.2.mkv", 5, size=(16, 16), times=[0, 100, 1500, 1600, 3000])
    write(root / "more" / "v1.2.de.vtt", "WEBVTT\n\n00:00.000 --> 00:02.000\numrühren\n")
    write(
        root / "more" / "v1.2.en.vtt",
        "WEBVTT\n\n00:00.000 --> 00:02.000\nstir <script>\n\n00:02.000 --> 00:03.000\n♪\n",
    )
    numbered(root / "val" / "c.mp4", 60)
    write(root / "val" / "c.csv", CAPTIONS)
    for stray in (".DS_Store", "._c.mp4", "notes.csv"):
        write(root / stray, "x")
    return root
