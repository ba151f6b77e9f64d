"""What a column's name says about it. Patterns are for plain names: in small letters, with no spaces or marks."""

import re

from pb_certify.tables.cells import plain_name

NUMBERED = "(id|no|nr|num|number|index|idx|code|key|name)?"
EPISODES = "episode|ep|trajectory|traj|rollout"
PEOPLE = (
    "patient|pat|pt|subject|subj|usubj|participant|person|user|customer|client|member|animal|mouse|household|family"
)

EPISODE = re.compile(f"({EPISODES})s?{NUMBERED}")
PERSON = re.compile(f"({PEOPLE}){NUMBERED}|pid(num)?|mrn|nhs(no|number)|seqn|eid|(full|last|sur)?name|id")
ID = re.compile(f"({EPISODES}|patient|subject|participant|person|stay|icustay){NUMBERED}|id")  # may name the episodes
TRIP = re.compile(f"(trip|flight|mission|sortie|journey|voyage|ride|drive|lap|game){NUMBERED}")  # may be an episode
STEP = re.compile("(time)?step|t")
STEP_NUMBER = re.compile("(time)?step(no|nr|num|number|index|idx)?")
TIME = re.compile("(sim|elapsed|date)?time(stamp)?(s|secs?|ms|utc)?|ts|stamp|elapsed|seconds")
CLOCK = re.compile(f"{STEP_NUMBER.pattern}|{TIME.pattern}|[tik]|(sample|frame|tick|seq|sequence|counter){NUMBERED}")
DATE = re.compile(".*(date|day|week|month|year|hour|shift)")
SEED = re.compile("(env|eval|episode|reset)?seed")
POLICY = re.compile(
    "(policy|agent|model|controller|checkpoint|ckpt|algo|algorithm|method|arm|treatment|run|variant|version|config"
    "|firmware|fw|software|sw|release|build|(git)?commit|revision"
    f"|experiment|deterministic|split|mode|phase|key|metric|tag|variable)(version|ver|rev|hash|sha)?{NUMBERED}"
)
COUNTER = re.compile(f"({EPISODES}|{PEOPLE}|record)s?{NUMBERED}|id|index|unnamed0|")  # the last is pandas' index
LENGTH = re.compile("l|(episode|episodic|ep)?(lengths?|len)|(n|num|episode|ep)steps")
FREQUENCY = re.compile("counts?|freq|frequency|(n|num)(episodes|patients)?")
LOST = re.compile("(is)?(lost(tofollowup|tofu)?|ltfu|censor(ed)?|dropouts?|droppedout|withdrawn|withdrew|imputed)")
COMPLETED = re.compile("(is|study|trial|followup|fu)?complete[dr]?(study|trial|followup|fu)?|followedup")
ATTEMPT = re.compile(f"(attempts?|retry|retries|tries){NUMBERED}")
ASSIGNED = re.compile(".*(random|assign|alloc|planned).*|itt.*|arm|trt01p")
BEFORE_THE_DRAW = re.compile(
    "(study|trial|enrol+(ment)?|recruitment)?(site|cent(er|re)|hospital|clinic|country|region|strat(um|a)?|stage|phase"
    f"|period|cohort|wave|batch|year|age|sex|gender){NUMBERED}|(enrol+(ment|ed)?|recruitment|entry)date|baseline.*"
)
CONTROL = re.compile(".*(placebo|control|usual|standard|sham|untreated).*|none|no|soc")  # an arm's, and no column's
OF_A_STEP = re.compile("(next)?(action|obs|observation|state)s?")
NEXT_STATE = re.compile("next(obs|observation|state)s?")
STEP_REWARD = re.compile("(next|step)?rewards?|r|rews?")

# Flags for an episode's end: of any kind, by the task's rules, by a time limit, negated, and for its first row.
DONE = re.compile("(is|next|episode)?(dones?|last|end|ended|finished)|endofepisode|laststep|episodeends")
TERMINAL = re.compile("(is|next)?(terminals?|terminated|terminations?|terms?)")
TIMEOUT = re.compile("(is|next|timelimit)?(timeouts?|timedout|truncated|truncations?|truncs?)")
NOT_DONE = re.compile("not(dones?|terminals?)")
START = re.compile("isfirst|episodestarts?|newepisode")

# For these whole names higher is better. Any other may be a harm: pain_score, returned_to_icu, value.
RETURN = re.compile("(episodic|episode|ep|total|eval|test)?(returns?|rewards?)|r|results|(is)?success(es)?|survived")
YES_OR_NO = re.compile("(is)?success(es)?|survived")
NOT_ONE_EPISODE = re.compile("mean|avg|average|median|smooth|best|max|rolling|moving|cumul|running", re.IGNORECASE)


def is_return(name: str) -> bool:
    """W&B puts a run's name, and loggers a section, before a metric's own."""
    return bool(RETURN.fullmatch(plain_name(re.sub(r"^(.* - )?((charts|eval|test)/)?", "", name, flags=re.IGNORECASE))))


def is_some_id(name: str) -> bool:
    return bool(re.search(r"(?i:(^|[\W_])(uu)?id)$|[a-z]I[dD]$", name.strip()))
