"""The benchmarks' class names and official splits."""

from __future__ import annotations

from typing import Literal, get_args

Protocol = Literal[
    "ntu60_cross_subject", "ntu60_cross_view", "ntu120_cross_subject", "ntu120_cross_setup"
]
PROTOCOLS = frozenset(get_args(Protocol))

NTU_TRAINING_PERFORMERS = frozenset(
    {1, 2, 4, 5, 8, 9, *range(13, 20), 25, 27, 28, 31, 34, 35, 38}
    | {45, 46, 47, 49, 50, *range(52, 60), 70, 74, 78, *range(80, 87), 89}
    | {*range(91, 96), 97, 98, 100, 103}
)


def ntu_trains_on(protocol: str, setup: int, camera: int, performer: int) -> bool:
    if protocol.endswith("subject"):
        return performer in NTU_TRAINING_PERFORMERS
    return camera in (2, 3) if protocol.endswith("view") else setup % 2 == 0


def _names(text: str) -> tuple[str, ...]:
    return tuple(" ".join(name.split()) for name in text.split(","))


NTU = _names(
    """drink water, eat meal, brush teeth, brush hair, drop, pick up, throw, sit down, stand up,
    clapping, reading, writing, tear up paper, put on jacket, take off jacket, put on a shoe,
    take off a shoe, put on glasses, take off glasses, put on a hat, take off a hat, cheer up,
    hand waving, kicking something, reach into pocket, hopping, jump up, phone call,
    play with phone, type on a keyboard, point to something, taking a selfie, check time,
    rub two hands, nod head or bow, shake head, wipe face, salute, put palms together,
    cross hands in front, sneeze or cough, staggering, falling down, headache, chest pain,
    back pain, neck pain, nausea or vomiting, fan self, punch or slap, kicking a person, pushing,
    pat on back, point finger at a person, hugging, giving object, touch pocket, shaking hands,
    walking towards, walking apart, put on headphone, take off headphone, shoot at basket,
    bounce ball, tennis bat swing, juggle table tennis ball, hush, flick hair, thumb up, thumb down,
    make OK sign, make victory sign, staple book, counting money, cutting nails, cutting paper,
    snap fingers, open bottle, sniff or smell, squat down, toss a coin, fold paper, ball up paper,
    play magic cube, apply cream on face, apply cream on hand, put on bag, take off bag,
    put object into bag, take object out of bag, open a box, move heavy objects, shake fist,
    throw up cap, capitulate, cross arms, arm circles, arm swings, run on the spot, butt kicks,
    cross toe touch, side kick, yawn, stretch oneself, blow nose, hit with object, wield knife,
    knock over, grab stuff, shoot with gun, step on foot, high-five, cheers and drink, carry object,
    take a photo, follow, whisper, exchange things, support somebody, rock-paper-scissors"""
)
NW_UCLA = dict(
    zip(
        (1, 2, 3, 4, 5, 6, 8, 9, 11, 12),
        _names(
            """pick up with one hand, pick up with two hands, drop trash, walk around, sit down,
            stand up, donning, doffing, throw, carry"""
        ),
        strict=True,
    )
)
UWA3D = _names(
    """one hand waving, one hand punching, two hand waving, two hand punching, sitting down,
    standing up, vibrating, falling down, holding chest, holding head, holding back, walking,
    irregular walking, lying down, turning around, drinking, phone answering, bending, jumping jack,
    running, picking up, putting down, kicking, jumping, dancing, mopping floor, sneezing,
    sitting down on a chair, squatting, coughing"""
)
UTD_MHAD = _names(
    """swipe left, swipe right, wave, clap, throw, arm cross, basketball shoot, draw x,
    draw circle clockwise, draw circle counterclockwise, draw triangle, bowling, boxing,
    baseball swing, tennis swing, arm curl, tennis serve, push, knock, catch, pick up and throw,
    jog, walk, sit to stand, stand to sit, lunge, squat"""
)
