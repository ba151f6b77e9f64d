# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "cloudpickle>=3.0", "gymnasium>=1.2,<2", "icu-sepsis>=2.0.1,<3", "imageio>=2.34", "moviepy>=2.1", "numpy>=2.0",
#   "pygame-ce>=2.5", "scipy>=1.13", "torch>=2.9", "tqdm>=4.66", "tyro>=1.0,<2", "wandb>=0.32",
# ]
# ///
"""PB-SAC for discrete actions: trains a policy and certifies a lower bound on its return.

    python pb_sac_discrete.py --threshold 0.7818
    python pb_sac_discrete.py --env-id CartPole-v1

Soft Actor-Critic, plus a periodic PAC-Bayes cycle that fits a Gaussian posterior over the actor's weights and bounds
its return. At the end the saved policy gets a certificate of its own: the number to deploy on. Discrete observations
get tables, and all others networks.

From the top: the settings, `main`, acting and the SAC update, the networks, the posterior and the paper's bound,
the cycle, and the certificates.
Below the divider is what surrounds the algorithm: storage, environments, workers, checks, resuming and the run folder.
`load_policy(run_dir)` gives back a saved policy.
"""

import bisect
import contextlib
import copy
import ctypes.util
import dataclasses
import datetime
import decimal
import difflib
import fcntl
import functools
import hashlib
import importlib.metadata
import inspect
import io
import itertools
import json
import math
import multiprocessing
import os
import pickle
import queue
import random
import re
import select
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, NoReturn, NotRequired, Self, TypedDict, TypeVar

import cloudpickle
import gymnasium as gym
import numpy as np
import scipy.special
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm

ALGORITHM = "pb_sac_discrete"
SCRIPT = Path(globals().get("__file__", ALGORITHM)).stem  # a renamed copy goes by its own name
FORMAT = 1

# A setting left at AUTO takes its value from DEFAULTS, so every value that the user gives wins.
AUTO: Any = None
T = TypeVar("T")
if TYPE_CHECKING:
    Auto = Annotated[T, "filled in by set_up"]
    Json = Any  # text or a dict; a dict after set_up
else:
    Auto = Annotated[tyro.conf.DisallowNone[T | None], tyro.conf.arg(help_behavior_hint="(default: automatic)")]
    Json = Annotated[str, tyro.conf.arg(metavar="JSON")]


class UsualInt(int):
    """A default that the preset may replace. Its type tells it from the same number given by the user."""

    is_default = True


@dataclasses.dataclass
class Args:
    """Train PB-SAC on an environment with Discrete actions, and certify the policy."""

    exp_name: str = SCRIPT
    """name of the experiment"""
    seed: int = 1
    """seed of every random stream in the run"""
    torch_deterministic: bool = True
    """ask cuDNN for repeatable results"""
    cuda: bool = True
    """train on an accelerator if torch finds one"""
    threads: Auto[int] = AUTO
    """torch threads in the training process: half of the cores allowed, at most 4"""
    track: bool = False
    """log to Weights & Biases"""
    wandb_project_name: str = "pb-sac"
    """W&B project"""
    wandb_entity: str | None = None
    """W&B user or team"""
    capture_video: bool = False
    """record some training episodes in the run folder"""
    run_dir: str | None = None
    """where the run's files go, instead of a new folder under runs/"""
    resume: str | None = None
    """go on with the run in this folder"""
    checkpoint_frequency: Auto[int] = AUTO
    """steps between checkpoints; each waits for the end of an episode"""
    log_frequency: Auto[int] = AUTO
    """steps between rows of metrics"""
    env_id: str = "Sepsis/ICU-Sepsis-v2"
    """a Gymnasium id; module:Name-v0 imports your module first"""
    env_kwargs: Json = "{}"
    """arguments for gym.make"""
    max_episode_steps: Auto[int] = AUTO
    """time limit of an episode: the environment's own, or 1,000 if it has none"""
    total_timesteps: Auto[int] = AUTO
    """stop after this many steps"""
    total_episodes: Auto[int] = AUTO
    """stop after this many episodes, if that comes first"""

    preset: Literal["auto", "fast", "cleanrl", "paper"] = "auto"
    """fast: cheap cycles and the best policy; cleanrl: the defaults of 0.1.0; paper: Algorithm 1 as written"""
    hidden_size: int = 256
    """width of the two hidden layers"""
    buffer_size: Auto[int] = AUTO
    """observations that the replay buffer holds"""
    gamma: Auto[float] = AUTO
    """discount factor"""
    tau: Auto[float] = AUTO
    """how far the target critics move towards the critics in one update"""
    batch_size: Auto[int] = AUTO
    """transitions in one update"""
    learning_starts: Auto[int] = AUTO
    """steps of random actions before the first update"""
    policy_lr: Auto[float] = AUTO
    """learning rate of the actor"""
    q_lr: Auto[float] = AUTO
    """learning rate of the critics and of alpha"""
    anneal_lr: Auto[bool] = AUTO
    """lower the critics' learning rate linearly over the run"""
    update_frequency: Auto[int] = AUTO
    """steps between critic updates"""
    policy_frequency: Auto[int] = AUTO
    """N: the actor gets N updates after every N critic updates"""
    policy_updates: int | None = None
    """give the actor this many updates each time, instead of N"""
    target_network_frequency: int = 1
    """steps between updates of the target critics"""
    alpha: Auto[float] = AUTO
    """weight of the entropy bonus; with --autotune, its starting value"""
    alpha_decay: Auto[float] = AUTO
    """without --autotune, alpha falls linearly to this fraction of itself"""
    autotune: Auto[bool] = AUTO
    """tune alpha towards a target entropy"""
    target_entropy_scale: Auto[float] = AUTO
    """the target entropy, as a share of the most that a state allows"""
    backup_entropy: Auto[bool] = AUTO
    """count the entropy bonus in the critics' target"""
    action_mask: Auto[bool] = AUTO
    """take only the actions that a mask allows: in info, in the observation, or from action_masks()"""
    q_init: Auto[float] = AUTO
    """what a table of Q-values starts at"""

    pb_update_freq: int = 20_000
    """steps between PAC-Bayes cycles; 0 for none"""
    pb_trajectories: int = UsualInt(10_000)
    """T: counted episodes of a cycle"""
    pb_horizon: int = 75
    """H: steps in each of them"""
    pb_beta: float = 1.0
    """weight of the KL term when the posterior is fitted"""
    pb_lambda: float = 0.01
    """share of a posterior sample that is mixed into the actor"""
    pb_lambda_decay: float = 0.99
    """factor on that share after each cycle"""
    pb_init_std: Auto[float] = AUTO
    """standard deviation of the first prior"""
    pb_prior: Auto[Literal["actor", "posterior"]] = AUTO
    """centre the prior on the frozen actor, or on the last posterior as the paper does"""
    pb_rollouts: Auto[Literal["posterior", "actor"]] = AUTO
    """play each episode with a new posterior sample, or with the frozen actor as the paper does"""
    pb_reward_range: Auto[Literal["width", "max"]] = AUTO
    """R in Eq. 9: the width of all rewards seen, or the largest training reward as in the paper"""
    pb_workers: Auto[int] = AUTO
    """rollout processes: one for each core allowed, at most 8 (1 on ICU-Sepsis); 0 plays in the training process"""
    delta: float = 0.05
    """the chance that a certificate is wrong"""
    cert_episodes: Auto[int] = AUTO
    """counted episodes of the final certificate"""
    reward_min: float | None = None
    """the lowest reward that a step can give, by the reward's definition"""
    return_min: float | None = None
    """the lowest return that a whole episode can have, by the reward's definition"""
    threshold: float | None = None
    """the mean return that the final certificate must show; exit code 3 if it does not"""

    from_env_fn: tyro.conf.Suppress[bool] = False
    """set by `main`: the environment came from the caller's function, and no id rebuilds it"""
    typed: tyro.conf.Suppress[tuple[str, ...]] = ()
    """the settings named on the command line, which --resume checks even if they equal a default"""

    _: dataclasses.KW_ONLY
    eval_frequency: Auto[int] = AUTO
    """steps between tests of the deterministic policy, whose best is kept; by default never, unless a flag needs it"""
    eval_episodes: int = 10
    """episodes in each of those tests, which no certificate counts"""
    final_policy: Auto[Literal["last", "best"]] = AUTO
    """which becomes policy.pt: the last, or under --preset fast the best"""
    stop_when_certified: bool = False
    """try for a certificate whenever a test looks good enough, and stop at the first to reach --threshold"""
    pb_explore: float = 0.0
    """the share of training episodes that act with one widened draw from the posterior; 0.5 for sparse rewards"""
    clip_below: float | None = None
    """certify the mean of max(return, this value), which needs no floor"""
    assume_independent: bool = False
    """give a bound although one seed gave two different episodes; the statement says so"""
    one_scenario: bool = False
    """give a verdict although all episodes are the same; the statement says so"""
    norm_obs: Auto[bool] = AUTO
    """standardise observations by running statistics, which are saved with the policy; on where they pass 1,000"""
    shrink_rewards: Auto[bool] = AUTO
    """once a reward passes 1,000, learn from rewards in units of the largest one's power of ten; logs stay raw"""
    norm_rewards: Auto[bool] = AUTO
    """learn from rewards divided by the deviation of the running discounted return; logs stay raw"""
    n_step: int = UsualInt(1)
    """steps whose rewards are summed in the critics' target"""
    onednn: bool = False
    """multiply the updates' matrices with oneDNN and not MKL; a little faster on Intel processors with AMX"""
    default_limit: tyro.conf.Suppress[bool] = False
    """set by `main`: neither the user nor the environment chose the time limit"""

    def check(self, env: gym.Env) -> None:
        refuse_multi_discrete(self, env)
        if kind_of(env) == "box":
            refuse(f"{self.env_id} has Box actions: use pb_sac_continuous.py.")
        check_sac(self)
        check_pac_bayes(self)
        require(self, "q_init", math.isfinite, "a finite number")


# The paper's settings for SAC. They are the defaults too, except where a row of DEFAULTS does better.
PAPER = dict(
    buffer_size=1_000_000, gamma=0.99, tau=0.005, batch_size=256, learning_starts=5_000, policy_lr=3e-4, q_lr=1e-3,
    anneal_lr=False, update_frequency=1, policy_frequency=2, alpha=0.2, alpha_decay=1.0, autotune=True,
    backup_entropy=True, q_init=0.0, action_mask=False,
)  # fmt: skip

# Later rows override earlier ones: "all", the kind of environment, "sepsis" on ICU-Sepsis, the preset, and
# its rows for that kind.
DEFAULTS: dict[str, dict[str, Any]] = {
    "all": PAPER | dict(
        checkpoint_frequency=20_000, log_frequency=100, action_mask=True, target_entropy_scale=0.5, cert_episodes=1_000,
        pb_init_std=0.003, pb_prior="actor", pb_rollouts="posterior", pb_reward_range="width",
    ),
    "vector": dict(
        total_timesteps=60_000, buffer_size=100_000, learning_starts=1_000, batch_size=64, update_frequency=2,
        policy_frequency=1, tau=0.02, anneal_lr=True,
    ),
    "table": dict(
        total_timesteps=300_000, checkpoint_frequency=100_000, log_frequency=1_000, batch_size=1_024,
        update_frequency=32, policy_frequency=1, tau=0.5, policy_lr=0.03, q_lr=0.3, anneal_lr=True, autotune=False,
        alpha=0.05, alpha_decay=0.02, q_init=1.0, pb_init_std=0.1, cert_episodes=20_000,
        backup_entropy=False,  # or the bonus would pay the agent for never ending an episode
    ),
    "sepsis": dict(
        total_episodes=300_000, total_timesteps=150_000_000, checkpoint_frequency=500_000, log_frequency=5_000,
        buffer_size=5_000_000, gamma=1.0, batch_size=8_192, update_frequency=1_024, tau=0.08, policy_lr=0.3, q_lr=3e-3,
        alpha=0.01, alpha_decay=0.4,
        pb_workers=1,  # a cycle from the tables is one short job
    ),
    "fast": dict(final_policy="best", eval_frequency=25_000, pb_trajectories=100),
    "fast table": dict(final_policy="last"),  # a test's few episodes can't rank tables
    "cleanrl": dict(norm_obs=False, shrink_rewards=False),
    "cleanrl table": dict(backup_entropy=True),
    "cleanrl sepsis": dict(backup_entropy=False),
    "paper": PAPER | dict(
        pb_prior="posterior", pb_rollouts="actor", pb_reward_range="max", norm_obs=False, shrink_rewards=False,
    ),
}  # fmt: skip


def main(args: Args, env_fn: "EnvFn | None" = None) -> int:
    """Train and certify. Returns 0, or 3 if the certificate is withheld or does not reach the threshold."""
    args, env, make_env, device = set_up(args, env_fn)
    agent = make_agent(args, env, device)
    buffer = ReplayBuffer(args.buffer_size, env, device)
    sampler = sample_sepsis if tables_match_step(env) else None
    pac_bayes = PacBayes(args, agent, env, make_env, sampler, published_reward_min(env))

    with contextlib.closing(pac_bayes.workers), Run(args, env, agent, buffer, pac_bayes=pac_bayes.state) as run:
        run.between_episodes = pac_bayes.try_to_stop
        for reward in collect(
            run.env, Explorer(agent, buffer, pac_bayes.state), buffer, run
        ):  # act, and store the step
            agent.learn(buffer, run)  # SAC's updates
            pac_bayes.watch(reward, run)
            if args.pb_update_freq and run.step % args.pb_update_freq == 0:
                pac_bayes.cycle(run)  # fit the posterior, inject a sample of it, and bound its return
        return pac_bayes.finish(run)  # save the policy, and certify that file


def make_agent(args: Args, env: gym.Env, device: torch.device) -> "SAC":
    return SAC(args, CategoricalActor(env, args, device), DiscreteCritics(env, args))


# -------------------------------------------------------------------------------------------------- acting and learning


class Batch(NamedTuple):
    obs: Tensor
    mask: Tensor
    action: Tensor
    reward: Tensor  # (B,)
    terminated: Tensor  # (B,); a time limit does not count
    next_obs: Tensor
    next_mask: Tensor


class NStepBatch(Batch):
    """`reward` is the discounted sum over several steps, and `next_obs` is where they end."""

    discount: Tensor  # (B,); gamma to the power of their number


def collect(env: gym.Env, agent: Any, buffer: "ReplayBuffer", run: "Run") -> Iterator[float]:
    """Play training episodes into the buffer until the run is over, and yield each step's reward."""
    policy = agent.policy
    run.between_episodes(run)
    while run.progress() < 1 and not run.stopped:
        obs, info = env.reset(seed=episode_seed(env, run.args.seed, "train", run.episodes))
        features, mask = policy.observe(obs, info)
        buffer.add(features, mask, first=True)
        episode_return, length, extras, done = 0.0, 0, dict[str, float](), False
        while not done:
            action = agent.explore(features, mask, run)
            run.step += 1
            obs, reward, terminated, truncated, info = env.step(policy.to_env(action))
            reward = run.take_in(reward, info, extras)
            features, mask = policy.observe(obs, {} if terminated else info)  # a terminal state may allow nothing
            buffer.add(features, mask, action, reward, terminated)
            episode_return, length, done = episode_return + reward, length + 1, terminated or truncated
            run.in_episode = not done and run.step < run.args.total_timesteps
            yield reward
            if run.step % run.args.log_frequency == 0:
                run.log_losses(agent.losses)
            if run.step == run.args.total_timesteps and not done:
                return
        run.end_episode(episode_return, length, extras)
        run.pause()


def next_batch(buffer: "ReplayBuffer", net: Any, rng: np.random.Generator, run: "Run") -> Batch:
    """A batch to learn from. Now and then, the network's statistics first take in the newest observations."""
    first = next(net.children(), None)
    if isinstance(first, Normalize) and (not first.count or buffer.written - first.count >= 256):
        first.update(buffer.observations_since(int(first.count)))
    args, steps = run.args, getattr(run.args, "n_step", 1)
    batch = (
        buffer.sample_sums(args.batch_size, rng, steps, args.gamma)
        if steps > 1
        else buffer.sample(args.batch_size, rng)
    )
    batch.reward.div_(run.reward_unit)
    return batch


def annealed(rate: float, run: "Run") -> float:
    """A learning rate that falls linearly, then holds above zero so that a lengthened run still learns."""
    return rate * max(1 - run.schedule(), 0.02)


@dataclasses.dataclass
class ReturnSpread:
    """The deviation of the running discounted return, over all steps so far: the unit of --norm-rewards."""

    running: float = 0.0
    count: int = 0
    mean: float = 0.0
    var: float = 0.0

    def update(self, reward: float, gamma: float, in_episode: bool) -> float:
        value, self.count = gamma * self.running + reward, self.count + 1
        self.running, shift = value if in_episode else 0.0, value - self.mean
        self.mean += shift / self.count
        self.var += (shift * (value - self.mean) - self.var) / self.count
        return max(math.sqrt(self.var), abs(self.mean) / 10) or 1.0  # returns that hardly vary must not grow huge


class SAC:
    """Soft Actor-Critic (Haarnoja et al., 2018). All that depends on the kind of action is in the actor."""

    def __init__(self, args: Args, policy: Any, critics: nn.Module) -> None:
        self.args, self.policy, self.critics = args, policy, critics.to(policy.device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = torch.tensor(args.alpha, device=policy.device).log().requires_grad_(args.autotune)
        self.target_weights: list[Tensor] = list(self.targets.parameters())
        self.actor_optimizer = Adam(policy.net.parameters(), args.policy_lr)
        self.critic_optimizer = Adam(self.critics.parameters(), args.q_lr)
        self.alpha_optimizer = Adam([self.log_alpha], args.q_lr)
        self.rng, self.spread = np.random.default_rng(seed_for(args.seed, "agent")), ReturnSpread()
        self.losses: dict[str, Any] = {}  # tensors or numbers; the mean of each is logged as losses/NAME

    def explore(self, features: Any, mask: np.ndarray, run: "Run") -> Any:
        return self.policy.explore(features, mask, self.rng, run.step < self.args.learning_starts)

    def critic_loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            next_value, next_log_prob = self.policy.evaluate(self.targets, batch.next_obs, batch.next_mask)
            if self.args.backup_entropy:
                next_value = next_value - self.log_alpha.exp() * next_log_prob
            discount = batch.discount if isinstance(batch, NStepBatch) else self.args.gamma
            target = batch.reward + discount * next_value.masked_fill(batch.terminated, 0)  # (B,)
        q = self.critics(normalized(self.policy.net, batch.obs), batch.action)  # (critics, B)
        errors = (q - target).square().mean(1)
        values, losses = q.detach(), errors.detach()
        self.losses.update(qf1_values=values[0], qf2_values=values[-1], qf1_loss=losses[0], qf2_loss=losses[-1])
        self.losses.update(qf_loss=losses)
        return errors.sum()

    def actor_loss(self, batch: Batch) -> Tensor:
        """The actor's loss plus alpha's; each reaches only its own parameters."""
        alpha = self.log_alpha.exp()
        q, log_prob = self.policy.evaluate(self.critics, batch.obs, batch.mask)
        loss = (alpha.detach() * log_prob - q).mean()
        self.losses.update(actor_loss=loss.detach(), alpha=alpha.detach())
        if not self.args.autotune:
            return loss
        target_entropy = self.args.target_entropy_scale * self.policy.reference_entropy(batch.mask)
        alpha_loss = -alpha * (log_prob.detach() + target_entropy).mean()
        self.losses.update(alpha_loss=alpha_loss.detach())
        return loss + alpha_loss

    def learn(self, buffer: "ReplayBuffer", run: "Run") -> None:
        args = self.args
        if args.norm_rewards:
            run.reward_unit = self.spread.update(buffer.last_reward(), args.gamma, run.in_episode)
        if run.step % args.update_frequency == 0 and run.step > args.learning_starts:
            with onednn_products(args.onednn):
                self.update(buffer, run)

    def update(self, buffer: "ReplayBuffer", run: "Run") -> None:
        args = self.args
        if args.anneal_lr:
            self.critic_optimizer.lr = annealed(args.q_lr, run)
        if not args.autotune:
            self.log_alpha.fill_(args.alpha * (1 - (1 - args.alpha_decay) * run.schedule())).log_()
        batch = next_batch(buffer, self.policy.net, self.rng, run)
        descend(self.critic_loss(batch), self.critic_optimizer)
        if run.step // args.update_frequency % args.policy_frequency == 0:
            optimizers = [self.actor_optimizer, self.alpha_optimizer] if args.autotune else [self.actor_optimizer]
            for _ in range(args.policy_updates or args.policy_frequency):
                descend(self.actor_loss(batch), *optimizers)
        if run.step % args.target_network_frequency < args.update_frequency:
            with torch.no_grad():
                torch._foreach_lerp_(self.target_weights, self.critic_optimizer.weights, args.tau)

    def parts(self) -> dict[str, Any]:
        """All that a checkpoint must hold."""
        nets = dict(actor=self.policy.net, critics=self.critics, targets=self.targets, log_alpha=self.log_alpha)
        optimizers = self.actor_optimizer.state + self.critic_optimizer.state + self.alpha_optimizer.state
        spread = {"spread": vars(self.spread)} if self.args.norm_rewards else {}
        return nets | dict(optimizers=optimizers, rng=self.rng) | spread


# ------------------------------------------------------------------------------------------------------------- networks


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    require_memory(64 * (inputs + hidden + outputs) * hidden, "A network", "lower --hidden-size")
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, outputs),
    )


class Normalize(nn.Module):
    """Standardises by running statistics. They are buffers, so they are saved with the policy and stay fixed in use."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name, value in dict(mean=torch.zeros(size), var=torch.ones(size), count=torch.tensor(0)).items():
            self.register_buffer(name, value)

    def update(self, x: Tensor) -> None:
        self.count += len(x)
        share, shift = len(x) / self.count, x.mean(0) - self.mean
        self.var += share * (x.var(0, correction=0) - self.var + (1 - share) * shift**2)
        self.mean += share * shift

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).mul_((self.var + 1e-8).rsqrt()).clamp_(-10, 10)


def with_normalize(net: nn.Sequential, env: gym.Env, wanted: bool) -> nn.Sequential:
    return nn.Sequential(Normalize(gym.spaces.flatdim(env.observation_space)), *net) if wanted else net


def normalized(net: Any, obs: Tensor) -> Tensor:
    """Observations as the network's first weights see them. The critics see them so too."""
    return net[0](obs) if isinstance(net, nn.Sequential) and isinstance(net[0], Normalize) else obs


class Table(nn.Module):
    """One row of values for each state."""

    def __init__(self, env: gym.Env, value: float = 0.0) -> None:
        super().__init__()
        shape = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        cure = "give the observations as a Box of features"  # counting Adam's state, targets and checkpoints
        require_memory(128 * math.prod(shape), f"Learning a table of {shape[0]:,} by {shape[1]:,}", cure)
        self.weight = nn.Parameter(torch.full(shape, float(value)))

    def forward(self, states: Tensor) -> Tensor:
        return self.weight.index_select(0, states)


class DiscretePolicy:
    """A table or network that scores each action of a Discrete. In here, states and actions count from 0."""

    def __init__(self, net: Any, observation_space: Any, action_space: Any, action_mask: bool) -> None:
        self.net, self.device, self.tabular = net, next(net.parameters()).device, isinstance(net, Table)
        self.observation_space, self.action_space = observation_space, action_space
        self.size, self.start = gym.spaces.flatdim(action_space), action_space.start.tolist()
        self.scaling, self.action_mask = "argmax", action_mask
        self.mask_source = "observation" if action_mask and has_mask(observation_space) else "info"
        self.masks: dict[tuple[int, ...] | None, np.ndarray] = {None: np.ones(self.size, dtype=bool)}
        if self.tabular:
            self.states = range(int(observation_space.start), int(observation_space.start + observation_space.n))

    def observe(self, obs: Any, info: dict[str, Any]) -> tuple[Any, np.ndarray]:
        if self.mask_source == "observation" and np.any(obs["action_mask"]):  # a last one may allow nothing
            info = {"action_mask": obs["action_mask"]} | info
        mask = self.allowed(info if self.action_mask else {})
        if not self.tabular:
            return flatten(self.observation_space, obs), mask
        if not self.states.start <= obs < self.states.stop:
            raise RunError(f"the environment gave the observation {obs}, which is not in {self.observation_space}")
        return int(obs) - self.states.start, mask

    def allowed(self, info: dict[str, Any]) -> np.ndarray:
        if "admissible_actions" in info:
            key = tuple(info["admissible_actions"])
            if (known := self.masks.get(key)) is not None:
                return known
            mask = np.isin(np.arange(self.size) + self.start, key)
            if mask.sum() < len(set(key)) or np.array(key).dtype == bool:
                raise RunError(f'info["admissible_actions"] must list actions of {self.action_space}, not {key}')
            if mask.any() and len(self.masks) < 10_000:
                self.masks[key] = mask
        elif "action_mask" in info:
            parts = info["action_mask"]  # a MultiDiscrete's may come as one for each dimension
            mask = np.array(np.hstack(parts) if isinstance(parts, tuple | list) and parts else parts, dtype=bool)
            if mask.shape != (self.size,):
                raise RunError(f'info["action_mask"] has shape {mask.shape}, and there are {self.size} actions')
        else:
            return self.masks[None]
        if not mask.any():
            raise RunError("the action mask allows nothing in a state that is not terminal")
        return mask

    def outputs(self, features: Any) -> np.ndarray:
        if self.tabular:
            return self.net.weight.data.numpy()[features]
        return self.net(torch.as_tensor(features, device=self.device)).numpy(force=True)

    def best(self, scores: np.ndarray, mask: np.ndarray) -> Any:
        return np.where(mask, scores, -np.inf).argmax(-1)

    def to_env(self, action: Any) -> int:
        return int(action) + self.start

    def decide(self, features: Any, mask: np.ndarray) -> int:
        return self.to_env(self.best(self.outputs(features), mask))

    def __call__(self, obs: Any, info: dict[str, Any]) -> int:
        """The deterministic action: what is deployed and certified."""
        if self.mask_source == "method" and not info.keys() & {"action_mask", "admissible_actions"}:
            raise RunError('the policy was trained with masks: give it info | {"action_mask": env.action_masks()}')
        return self.decide(*self.observe(obs, info))


def log_probabilities(logits: Tensor, mask: Tensor) -> Tensor:
    """A masked action gets probability exactly 0, and a finite logarithm so that p log p is 0 and not NaN."""
    return logits.where(mask, -1e9).log_softmax(-1)


class CategoricalActor(DiscretePolicy):
    """SAC's softmax over the allowed actions."""

    def __init__(self, env: gym.Env, args: Args, device: torch.device) -> None:
        sizes = gym.spaces.flatdim(env.observation_space), args.hidden_size, gym.spaces.flatdim(env.action_space)
        net = Table(env) if kind_of(env) == "table" else with_normalize(mlp(*sizes), env, args.norm_obs)
        super().__init__(net.to(device), env.observation_space, env.action_space, args.action_mask)
        self.logits = net.weight.detach().numpy() if isinstance(net, Table) else None  # shares the table's memory
        check_first_mask(self, env)

    def explore(self, features: Any, mask: np.ndarray, rng: np.random.Generator, uniform: bool) -> Any:
        allowed = mask.nonzero()[0].tolist()
        if uniform or len(allowed) == 1:
            return allowed[int(rng.random() * len(allowed))]
        # For a handful of actions, plain Python is twice as fast as NumPy.
        logits = (self.outputs(features) if self.logits is None else self.logits[features])[mask].tolist()
        top = max(logits)
        sums = list(itertools.accumulate([math.exp(logit - top) for logit in logits]))
        return allowed[bisect.bisect(sums, rng.random() * sums[-1], hi=len(sums) - 1)]

    def evaluate(self, critics: Any, obs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """E[min Q(s, a)] and E[log pi(a|s)], summed exactly over the actions, each (B,)."""
        rows, spread = distinct_rows(obs.numpy(), mask.numpy()) if self.tabular else (slice(None), None)
        log_probs = log_probabilities(self.net(obs[rows]), mask[rows])
        probs = log_probs.softmax(-1)
        q, log_prob = (probs * critics.lowest(normalized(self.net, obs[rows]))).sum(1), (probs * log_probs).sum(1)
        return (q, log_prob) if spread is None else (q.index_select(0, spread), log_prob.index_select(0, spread))

    def q_of(self, outputs: Tensor, critics: Any, obs: Tensor, mask: Tensor) -> Tensor:
        """Q(s, pi(s)) for given outputs of the network, (B,): what the posterior is fitted to."""
        return (outputs.where(mask, -1e9).softmax(-1) * critics.lowest(normalized(self.net, obs))).sum(1)

    def reference_entropy(self, mask: Tensor) -> Tensor:
        return mask.sum(1).log()  # the most that each state allows, so the target can always be reached


def distinct_rows(states: np.ndarray, masks: np.ndarray) -> tuple[Any, Tensor | None]:
    """A large batch repeats few states. Returns one row for each, and where each row of the batch is among them."""
    place = np.full(states.max() + 1, -1)
    place[states] = np.arange(len(states))
    rows, spread = place[place >= 0], ((place >= 0).cumsum() - 1)[states]
    if not np.array_equal(masks.take(rows[spread], axis=0), masks):  # one state came with two masks
        return slice(None), None
    return torch.from_numpy(rows), torch.from_numpy(spread)


class TwinLinear(nn.Module):
    """Two independent linear layers as one batched product: (2, B, inputs) to (2, B, outputs)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as nn.Linear
        self.weight = nn.Parameter(torch.empty(2, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(2, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


def twin_mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        TwinLinear(inputs, hidden),
        nn.ReLU(inplace=True),
        TwinLinear(hidden, hidden),
        nn.ReLU(inplace=True),
        TwinLinear(hidden, outputs),
    )


class DiscreteCritics(nn.Module):
    """Twin Q-networks with an output for each action, or one table: twin tables that start equal stay equal."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        sizes = gym.spaces.flatdim(env.observation_space), args.hidden_size, gym.spaces.flatdim(env.action_space)
        self.net = Table(env, args.q_init) if kind_of(env) == "table" else twin_mlp(*sizes)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """Q(s, a) of each critic, (critics, B)."""
        if isinstance(self.net, Table):
            return self.net.weight.view(1, -1).gather(1, (obs * self.net.weight.shape[1] + action)[None])
        return self.net(obs.expand(2, -1, -1)).gather(2, action.expand(2, -1)[..., None]).squeeze(2)

    @torch.no_grad()
    def lowest(self, obs: Tensor) -> Tensor:
        """The smaller Q of every action, (B, A)."""
        return self.net(obs) if isinstance(self.net, Table) else self.net(obs.expand(2, -1, -1)).amin(0)


# ------------------------------------------------------------------------- posterior, mixing time and the paper's bound


def as_vector(net: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(net.parameters()).detach()


def as_weights(theta: Tensor, net: nn.Module) -> dict[str, Tensor]:
    """The inverse of `as_vector`."""
    shapes = {name: weight.shape for name, weight in net.named_parameters()}
    pieces = theta.split([shape.numel() for shape in shapes.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


def kl_divergence(shift: Tensor, log_scale: Tensor) -> Tensor:
    """KL(rho || mu) where rho's mean is mu's + std * shift, and its std is mu's * exp(log_scale)."""
    return ((shift.square() + (2 * log_scale).expm1()) / 2 - log_scale).sum()


def fit_posterior(
    agent: SAC, mean: Tensor, std: Tensor, obs: Tensor, mask: Tensor, generator: torch.Generator, steps: int = 32
) -> tuple[Tensor, Tensor, float]:
    """Minimise E_rho[-Q(s, pi_theta(s))] + beta KL(rho || mu), from the prior mu = N(mean, std^2).

    Returns rho's mean and std, and the KL. The fit is in units of the prior's std: on raw weights, Adam's first
    steps alone would cost a KL of hundreds.
    """
    policy = agent.policy
    offsets = torch.zeros(2, len(mean), device=mean.device, requires_grad=True)
    optimizer = Adam([offsets], lr=0, beta1=0.5)
    for step in range(steps):
        optimizer.lr = 0.1 * (1 - step / steps) ** 2  # ends near 0, or jitter would count as KL
        shift, log_scale = offsets
        noise = torch.randn(len(mean), generator=generator).to(mean.device)
        theta = mean + std * (shift + log_scale.exp() * noise)
        rows = torch.randint(len(obs), (256,), generator=generator)
        outputs = torch.func.functional_call(policy.net, as_weights(theta, policy.net), (obs[rows],))
        q = policy.q_of(outputs, agent.critics, obs[rows], mask[rows]).mean()
        descend(-q + agent.args.pb_beta * kl_divergence(shift, log_scale), optimizer)
    shift, log_scale = offsets.detach()
    return mean + std * shift, std * log_scale.exp(), kl_divergence(*offsets.detach().cpu().double()).item()


def mixing_time(rewards: np.ndarray, lengths: np.ndarray) -> float:
    """The integrated autocorrelation time, 1 + 2 sum_k rho_k, of episodes laid end to end; at least 1.

    The products of all pairs of steps within an episode add up to the square of its sum, so every lag is counted
    and none crosses an episode's end. Centring on the pooled mean keeps what an episode's steps have in common.
    """
    if rewards.min() == rewards.max():
        return 1.0
    centred = (rewards - rewards.mean()) / np.ptp(rewards)
    sums = np.add.reduceat(centred, lengths.cumsum() - lengths)
    return max(1.0, float(np.square(sums).sum() / np.square(centred).sum()))


def c_squared(reward_range: float, gamma: float, horizon: int, episodes: int) -> float:
    """Eq. 7, with the geometric series left as a sum so that gamma = 1 needs no special case."""
    return reward_range**2 * float(np.sum(gamma ** (2.0 * np.arange(horizon)))) / episodes


def uncertainty_term(c_squared: float, mixing_time: float, kl: float, delta: float) -> float:
    """The square root in Eq. 9. With an estimated mixing time and reward range, it is no guarantee."""
    return math.sqrt(c_squared * mixing_time * (kl + math.log(2 / delta)) / 2)


# -------------------------------------------------------------------------------------------------- the PAC-Bayes cycle


Episodes = tuple[np.ndarray, np.ndarray]  # the rewards of all episodes end to end, and each episode's length


def play(env: gym.Env, policy: Callable[[Any, dict[str, Any]], Any], seed: int, horizon: int) -> list[float]:
    """The rewards of one episode."""
    rewards: list[float] = []
    obs, info = env.reset(seed=seed)
    if hasattr(policy, "reset"):
        policy.reset()
    try:
        while len(rewards) < horizon:
            obs, reward, terminated, truncated, info = env.step(policy(obs, info))
            rewards.append(finite_reward(reward))
            if terminated or truncated:
                break
    except RunError as error:
        raise RunError(f"{error} (step {len(rewards) + 1} of the test episode with seed {seed})") from None
    return rewards


def play_episodes(
    env: gym.Env, numbers: range, policy: Any, key: tuple, horizon: int, posterior: Sequence[Tensor] = ()
) -> Episodes:
    """Episode i depends on (key, i) alone. Given a posterior's mean and std, each episode draws its own weights."""
    env, policy, episodes = SeedsEverything(env), frozen(policy), []
    if posterior:
        theta = as_vector(policy.net)
        nn.utils.vector_to_parameters(theta, policy.net.parameters())  # the weights are now views of theta
        policy.outputs = in_numpy(policy.net) or policy.outputs
    for i in numbers:
        if posterior:
            mean, std = posterior
            noise = torch.randn(len(mean), generator=torch.Generator().manual_seed(seed_for(*key, i, "theta")))
            torch.addcmul(mean, std, noise, out=theta)
        episodes.append(play(env, policy, episode_seed(env, *key, i), horizon))
    return np.concatenate(episodes), np.array([len(episode) for episode in episodes])


class Cycle(TypedDict):
    """A cycle whose posterior is fitted, and whose episodes are still to come. Training changes nothing in here."""

    cycle: int
    step: int
    theta: Tensor  # the frozen actor
    buffers: NotRequired[dict[str, Tensor]]  # and its running statistics
    mean: Tensor  # the posterior
    std: Tensor
    low: float  # the range of rewards in training until then
    high: float
    metrics: dict[str, float]
    fit_steps: int


class PacBayesState(TypedDict):
    """What PB-SAC adds to a checkpoint."""

    cycles: int
    mean: Tensor  # the last posterior
    std: Tensor
    low: float  # the range of rewards in training
    high: float
    test_low: float  # and in the test episodes
    test_high: float
    pending: list[Cycle]
    attempts: list[int]  # the steps at which a final certificate was begun
    certificate: dict[str, Any] | None  # the last of those
    broken: NotRequired[str]  # how an episode of this run proved its floor false


class PacBayes:
    """What PB-SAC adds to SAC. `sampler` plays all of a cycle's episodes at once in place of `play_episodes`, and
    `reward_min` is a lowest reward that the environment itself publishes."""

    def __init__(
        self,
        args: Args,
        agent: SAC,
        env: gym.Env,
        make_env: "EnvFn",
        sampler: Callable | None = None,
        reward_min: float | None = None,
    ) -> None:
        self.args, self.agent, self.sampler = args, agent, sampler
        self.horizon, self.overdue = min(args.pb_horizon, args.max_episode_steps), False
        theta = as_vector(agent.policy.net).cpu()
        self.state = PacBayesState(
            cycles=0, mean=theta, std=torch.full_like(theta, args.pb_init_std), low=0.0, high=1.0, test_low=0.0,
            test_high=1.0, pending=[], attempts=[], certificate=None,
        )  # fmt: skip
        self.certifier = Certifier(args, agent.policy, env, make_env, self.state, reward_min)
        self.workers, self.env = self.certifier.workers, self.certifier.workers.env

    def cycle(self, run: "Run") -> None:
        """Algorithm 1, lines 13 to 23."""
        args, state, policy = self.args, self.state, self.agent.policy
        self.overdue = self.workers.alone and run.in_episode  # the only copy of the environment is in use
        if self.overdue:
            return
        run.check_finite()
        state["cycles"] = k = state["cycles"] + 1
        generator = torch.Generator().manual_seed(seed_for(args.seed, "fit", k))

        # Freeze the actor, and see which states it visits.
        theta, buffers = as_vector(policy.net), dict(frozen(policy).net.named_buffers())
        obs, mask, first = self.visit_states(k)
        with torch.no_grad():
            q = policy.q_of(policy.net(obs[first]), self.agent.critics, obs[first], mask[first])
        q_value = q.mean().item() * run.reward_unit

        # Fit the posterior, starting from the prior.
        centre = theta if args.pb_prior == "actor" else state["mean"].to(theta)
        mean, std, kl = fit_posterior(self.agent, centre, state["std"].to(theta), obs, mask, generator)
        state["mean"], state["std"] = mean.cpu(), std.cpu()

        # Inject a sample of it into the actor.
        share = args.pb_lambda * args.pb_lambda_decay ** (k - 1)
        sample = torch.normal(state["mean"], state["std"], generator=generator).to(theta)
        policy.net.load_state_dict(as_weights(theta.lerp(sample, share), policy.net), strict=False)

        # Roll it out while training goes on; `log_cycle` then bounds its return.
        metrics = {"kl_div": kl, "q_value": q_value, "lambda": share, "posterior_std": std.mean().item()}
        state["pending"].append(Cycle(
            cycle=k, step=run.step, theta=theta.cpu(), buffers=buffers, mean=state["mean"], std=state["std"],
            low=state["low"], high=state["high"], metrics=metrics, fit_steps=len(obs),
        ))  # fmt: skip
        while len(state["pending"]) > 1 and not run.signal:  # one cycle at a time
            self.wait_for_cycle(run)
        self.poll(run)

    def visit_states(self, k: int, count: int = 2_000) -> tuple[Tensor, Tensor, list[int]]:
        """States and masks from fresh episodes of the frozen actor, and the row at which each episode starts."""
        env, policy, first = SeedsEverything(self.env), frozen(self.agent.policy), []
        seen: list[tuple[Any, np.ndarray]] = []

        def watched(obs: Any, info: dict[str, Any]) -> Any:
            seen.append(policy.observe(obs, info))
            return policy.decide(*seen[-1])

        with keeping_random_state():
            while len(seen) < count:
                first.append(len(seen))
                play(env, watched, episode_seed(env, self.args.seed, "states", k, len(first)), self.horizon)
        obs, mask = (torch.as_tensor(np.array(part)).to(self.agent.policy.device) for part in zip(*seen, strict=True))
        return obs, mask, first

    def roll_out(self, cycle: Cycle) -> None:
        """Have the workers start on the pilot and the T episodes."""
        args, policy = self.args, frozen(self.agent.policy)
        policy.net.load_state_dict(as_weights(cycle["theta"], policy.net) | cycle.get("buffers", {}), strict=False)
        job = functools.partial(
            self.sampler or play_episodes,
            policy=policy,
            key=(args.seed, "cycle", cycle["cycle"]),
            horizon=self.horizon,
            posterior=(cycle["mean"], cycle["std"]) if args.pb_rollouts == "posterior" else (),
        )
        episodes = pilot_size(args.pb_trajectories) + args.pb_trajectories
        self.workers.start(job, episodes, chunks=1 if self.sampler else 100)

    def log_cycle(self, cycle: Cycle, rewards: np.ndarray, lengths: np.ndarray, run: "Run") -> None:
        """The certificate and the paper's bound, from the same episodes."""
        args, state, k = self.args, self.state, cycle["cycle"]
        subject = "posterior" if args.pb_rollouts == "posterior" else "policy"
        delta = args.delta / (k * (k + 1))  # these add up to at most delta
        claim = Claim(subject, self.horizon, args.gamma, delta, cycle=k, global_step=cycle["step"])
        certificate = self.certifier.certify(claim, rewards, lengths, args.pb_trajectories, cycle["low"])

        width = max(cycle["high"], state["test_high"]) - min(cycle["low"], state["test_low"])
        reward_range = width if args.pb_reward_range == "width" else cycle["high"]
        counted = lengths[-args.pb_trajectories :]
        tau = mixing_time(rewards[-counted.sum() :], counted)
        c2 = c_squared(reward_range, args.gamma, self.horizon, args.pb_trajectories)
        mean = certificate["mean_return"]
        gap = uncertainty_term(c2, tau, cycle["metrics"]["kl_div"], args.delta)  # Eq. 9 is mean - gap
        paper = dict(paper_bound=mean - gap, empirical_return=mean, uncertainty_term=gap, c_squared=c2, mixing_time=tau)
        paper |= dict(r_max=reward_range, env_steps=cycle["fit_steps"] + len(rewards), **cycle["metrics"])
        report_cycle(certificate, paper, run)

    def watch(self, reward: float, run: "Run") -> None:
        """After every step: track the range of rewards, and see to the cycles."""
        state, declared = self.state, self.args.reward_min
        if not state["low"] <= reward <= state["high"]:
            if declared is not None and reward < declared <= state["low"]:
                run.say(f"warning: step {run.step:,} paid {reward:.5g}, which is below --reward-min.")
            state["low"], state["high"] = min(state["low"], reward), max(state["high"], reward)
        if self.overdue:
            self.cycle(run)
        elif run.step % self.args.log_frequency == 0 and not self.workers.alone:
            self.poll(run)

    def poll(self, run: "Run") -> None:
        """Keep the oldest pending cycle under way, and log it if its episodes have come in."""
        if self.state["pending"] and not self.workers.tasks:
            self.roll_out(self.state["pending"][0])
        if not self.workers.busy() and self.state["pending"]:
            self.wait_for_cycle(run)

    def wait_for_cycle(self, run: "Run") -> None:
        """Log the oldest pending cycle, unless a signal comes first."""
        pending = self.state["pending"]
        if not self.workers.tasks:
            self.roll_out(pending[0])
        if self.workers.busy():
            why = "; more --pb-workers or fewer --pb-trajectories would help" if len(pending) > 1 else ""
            run.say(f"waiting for the episodes of cycle {pending[0]['cycle']}{why}")
        if played := self.workers.gather(lambda: run.signal):
            self.log_cycle(pending.pop(0), played[0], played[1], run)

    def finish(self, run: "Run") -> int:
        """Certify the policy that training ends with, and return the exit code."""
        if not self.certified_at(run.step):
            run.end_training()
            self.attempt(run)
        return publish_final(self.state["certificate"] or {}, run)

    def try_to_stop(self, run: "Run") -> None:
        """--stop-when-certified. The test that chooses the moment is not among the certificate's episodes."""
        if self.args.stop_when_certified:
            fresh = run.tests["step"] == run.step > 0 and run.progress() < 1 and not self.certified_at(run.step)
            if fresh and (
                run.step in self.state["attempts"] or looks_good_enough(run.tests["returns"], self.certifier)
            ):
                self.attempt(run)
                say(f"attempt {len(self.state['attempts'])}: {(self.state['certificate'] or {})['verdict']}")
            run.stopped = (self.state["certificate"] or {}).get("verdict") == "PASS"

    def certified_at(self, step: int) -> bool:
        return (self.state["certificate"] or {}).get("global_step") == step

    def attempt(self, run: "Run") -> None:
        """Save the policy and the posterior, and certify the saved file."""
        state, earlier, net = self.state, self.state["certificate"], self.agent.policy.net
        if run.step not in state["attempts"]:
            state["attempts"].append(run.step)
            run.checkpoint()  # before its first episode is played, so that no resume wins its delta back
        if earlier and sha256_of(run.dir / "policy.pt") == earlier["policy_sha256"]:
            set_aside(run.dir, earlier["global_step"])
        run.save_policy(self.env)
        mean = state["mean"] if state["cycles"] else as_vector(net).cpu()
        posterior = dict(mean=as_weights(mean, net), std=as_weights(state["std"], net), cycle=state["cycles"])
        write_torch(run.dir / "posterior.pt", posterior)
        while state["pending"] and not run.signal:
            self.wait_for_cycle(run)
        state["certificate"] = final = run.leave() if run.signal else self.certify_saved_policy(run)
        run.checkpoint()
        write_json(run.dir / "certificate.json", final)

    def certify_saved_policy(self, run: "Run") -> dict[str, Any]:
        k, delta = len(self.state["attempts"]), self.args.delta
        share = 1 / (k * (k + 1)) if self.args.stop_when_certified else 1  # the shares add up to at most 1
        return self.certifier.certify_file(run.dir / "policy.pt", run, share * delta)

    # For programs that call these; nothing in this file does.

    def advance(self, run: "Run", leave: int) -> None:
        while len(self.state["pending"]) > leave and not run.signal:
            self.wait_for_cycle(run)
        self.poll(run)

    def certify(
        self, rewards: np.ndarray, lengths: np.ndarray, counted: int, low: float, **facts: Any
    ) -> dict[str, Any]:
        return facts | self.certifier.certify(Claim.of(facts), rewards, lengths, counted, low)


EXPLORATION_SIZE = 3.0  # a root mean square, in logits or before the tanh: enough to overrule a confident actor


class Explorer:
    """Stands for the agent in `collect`. Under --pb-explore, some episodes act with one theta from start to end, which
    keeps to a direction for long enough to find a distant reward. No certificate counts these episodes."""

    def __init__(self, agent: SAC, buffer: "ReplayBuffer", posterior: "PacBayesState") -> None:
        self.agent, self.policy, self.losses = agent, agent.policy, agent.losses
        self.buffer, self.posterior = buffer, posterior
        self.outputs: Callable[[Any], np.ndarray] | None = None  # of this episode's theta

    def explore(self, features: Any, mask: np.ndarray, run: "Run") -> Any:
        if run.args.pb_explore and not run.in_episode:
            self.outputs, share = None, run.args.pb_explore
            if math.ceil(share * (run.episodes + 1)) > math.ceil(share * run.episodes):  # evenly, from the first on
                twin = self.draw(np.random.default_rng(seed_for(run.args.seed, "explore", run.episodes)))
                self.outputs = in_numpy(twin.net) or twin.outputs
        if self.outputs is None:
            return self.agent.explore(features, mask, run)
        return self.policy.best(self.outputs(features), mask)

    def draw(self, rng: np.random.Generator) -> Any:
        """The actor plus the posterior's noise, scaled to move its outputs by EXPLORATION_SIZE on known states.
        The scale does not rest on the critic, so it can't collapse while there is no reward."""
        twin, obs = frozen(self.policy), self.buffer.observations(128, rng)
        theta, plain, std = as_vector(twin.net), twin.net(obs), self.posterior["std"]
        noise = 0.1 * std / std.mean() * torch.from_numpy(rng.standard_normal(len(theta), np.float32))
        for _ in range(5):  # in half steps, since the outputs can grow faster than the noise
            nn.utils.vector_to_parameters(theta + noise, twin.net.parameters())
            noise /= ((twin.net(obs) - plain) / EXPLORATION_SIZE).square().mean().item() ** 0.25 or 1
        nn.utils.vector_to_parameters(theta + noise, twin.net.parameters())
        return twin


# --------------------------------------------------------------------------------------------------------- certificates


@dataclasses.dataclass
class Claim:
    """What a certificate is about, and on what terms. The bound depends on nothing here that its episodes chose."""

    subject: str  # "policy" or "posterior"
    horizon: int
    gamma: float
    delta: float
    global_step: int | None = None
    cycle: int | None = None  # a cycle's number, or else
    attempt: int | None = None  # a final certificate's
    delta_of_all: float | None = None  # what the attempts share, in a run that tries until it passes
    threshold: float | None = None
    policy_sha256: str | None = None
    floor: float = 0.0
    floor_source: str = "declared"
    env_id: str = ""
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    wrappers: list[str] = dataclasses.field(default_factory=list)
    from_env_fn: bool = False
    seed: int | None = None
    assumptions: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    withheld: str | None = None  # why there can be no bound on the mean
    in_doubt: bool = False  # nor on the quantile

    @classmethod
    def of(cls, facts: dict[str, Any]) -> Self:
        return cls(**{field.name: facts[field.name] for field in dataclasses.fields(cls) if field.name in facts})


class Certifier:
    """Plays test episodes, chooses their floor and certifies them."""

    def __init__(
        self, args: Args, policy: Any, env: gym.Env, make_env: "EnvFn", state: PacBayesState, published: float | None
    ) -> None:
        if args.threshold is not None and {args.reward_min, args.return_min, args.clip_below, published} == {None}:
            refuse(
                "--threshold needs a floor: give --reward-min (the least a step pays), --return-min or --clip-below."
            )
        self.args, self.policy, self.state, self.published_min = args, policy, state, published
        self.trial = functools.partial(
            fingerprint, policy=frozen(policy), seed=args.seed, horizon=args.max_episode_steps
        )
        self.workers, self.doubts = tried_workers(args, env, make_env, self.trial)
        if gives_masks(env) and not getattr(args, "action_mask", True):
            self.doubts.append(IGNORES_MASKS)
        elif unread := unread_masks(env.reset(seed=0)[1]):
            self.doubts += [f"info[{unread[0]!r}] forbids nothing"] * hasattr(args, "action_mask")
        if args.threshold is not None and (fault := not_taken_on(args, self.doubts)):
            self.workers.close()
            refuse(f"{fault}.")

    def floor(self, claim: Claim, lowest_in_pilot: float) -> tuple[float, str]:
        """The least that an episode can return, and how that is known."""
        args, whole = self.args, claim.cycle is None  # a limit on returns says nothing about a cycle's short episodes
        declared = [] if args.reward_min is None else [return_floor(args.reward_min, claim.gamma, claim.horizon)]
        declared += [args.return_min] if whole and args.return_min is not None else []
        if whole and args.clip_below is not None:
            return args.clip_below, "clipped"
        if declared:
            return max(declared), "declared"
        if self.published_min is not None:
            return return_floor(self.published_min, claim.gamma, claim.horizon), "environment"
        return min(0.0, 2 * lowest_in_pilot), "clipped"

    def certify(
        self, claim: Claim, rewards: np.ndarray, lengths: np.ndarray, counted: int, low: float
    ) -> dict[str, Any]:
        """The certificate for a pilot and `counted` episodes. `low` is the lowest training reward before them."""
        args, state = self.args, self.state
        returns = discounted_returns(rewards, lengths, claim.gamma)
        claim.floor, claim.floor_source = self.floor(claim, float(returns[:-counted].min()))
        state["test_low"] = min(low, state["test_low"], float(rewards.min()))
        state["test_high"] = max(state["test_high"], float(rewards.max()))
        add_circumstances(claim, self, returns)
        whole = discounted_returns(rewards, lengths, 1.0)[
            (lengths < claim.horizon) | (claim.horizon == args.max_episode_steps)
        ]
        if args.reward_min is not None and below_floor(np.array(state["test_low"]), min(args.reward_min, 0)):
            state.setdefault("broken", f"a step paid {state['test_low']:.8g}, below --reward-min")
        if args.return_min is not None and len(whole) and below_floor(whole, args.return_min):
            state.setdefault(
                "broken", f"an episode returned {whole.min():.8g}, below the floor of {args.return_min:.8g}"
            )
        if "broken" in state:
            claim.withheld = claim.withheld or f"{state['broken']}; {TRUE_FLOOR}"
        if claim.floor_source == "clipped" and (claim.cycle or args.clip_below is None) and returns.min() < claim.floor:
            fault = f"an episode returned {returns.min():.8g}, below a clip that nobody asked for"
            claim.withheld = claim.withheld or f"{fault}; give --reward-min, --return-min or --clip-below"
        return certificate_of(claim, returns[:-counted], returns[-counted:])

    def reward_too_low(self) -> bool:
        return self.args.reward_min is not None and self.state["low"] < min(self.args.reward_min, 0)

    def certify_file(self, path: Path, run: "Run", delta: float) -> dict[str, Any]:
        """The number to deploy on: the saved file, on new episodes of full length, undiscounted."""
        args, policy, limit = self.args, frozen(self.policy), self.args.max_episode_steps
        claim = Claim("policy", limit, 1.0, delta, run.step, attempt=len(self.state["attempts"]))
        claim.threshold, claim.policy_sha256 = args.threshold, sha256_of(path)
        claim.delta_of_all = args.delta if args.stop_when_certified else None
        policy.net.load_state_dict(read_torch(path)["weights"])
        run.say(f"testing the saved policy on {args.cert_episodes:,} new episodes")
        job = functools.partial(play_whole, policy=policy, key=(args.seed, "final", claim.attempt), args=args)
        self.workers.start(job, pilot_size(args.cert_episodes) + args.cert_episodes)
        rewards, lengths, cut = self.workers.gather(lambda: run.signal, "testing") or run.leave()
        if cut.any():
            claim.warnings.append(f"the default limit of {limit:,} steps cut {cut.sum():,} episodes short; {OWN_LIMIT}")
            claim.withheld = claim.warnings[-1] if args.threshold is not None else None
        worst, step = run.worst_episode
        floor, source = self.floor(claim, 0)
        if source == "declared" and below_floor(np.array(worst), floor) and not self.reward_too_low():
            episode = f"the episode that ended at step {step:,}"
            self.state.setdefault("broken", f"{episode} returned {worst:.8g}, below the floor of {floor:.8g}")
        final = self.certify(claim, rewards, lengths, args.cert_episodes, self.state["low"])
        run.log(prefixed("final", final_metrics(final)))
        return final


def certificate_of(claim: Claim, pilot: np.ndarray, returns: np.ndarray) -> dict[str, Any]:
    """Bound the mean and the 5% quantile of the counted returns."""
    clip = claim.floor if claim.floor_source == "clipped" else -math.inf
    method, bound = mean_bound(pilot.clip(min=clip), returns.clip(min=clip), claim.floor, claim.delta)
    withheld, below = claim.withheld, int((returns < clip).sum())
    if bound is None and not withheld:
        lowest = min(pilot.min(), returns.min())
        withheld = f"an episode returned {lowest:.8g}, below the floor of {claim.floor:.8g}; {TRUE_FLOOR}"
    share = 1 - clopper_pearson(len(returns) - below, len(returns), claim.delta)
    tail = None if claim.in_doubt else quantile_bound(returns, 0.05, claim.delta)
    passed = not withheld and bound is not None and claim.threshold is not None and bound >= claim.threshold
    return in_words(dataclasses.asdict(claim) | {
        "episodes": len(returns),
        "pilot_episodes": len(pilot),
        "method": method,
        "mean_return": float(returns.mean()),
        "lower_bound": None if withheld else bound,
        "withheld": withheld,
        "clip_below": None if clip == -math.inf else clip,
        "below_clip": None if clip == -math.inf else {"episodes": below, "upper_bound": share},
        "quantile": {"level": 0.05, "lower_bound": tail},
        "verdict": None if claim.threshold is None else "PASS" if passed else "NOT SHOWN",
    })  # fmt: skip


def pilot_size(episodes: int) -> int:
    """Episodes that come first and are not counted. They may choose the method; the counted ones may not."""
    return max(20, episodes // 50)


def discounted_returns(rewards: np.ndarray, lengths: np.ndarray, gamma: float) -> np.ndarray:
    starts = lengths.cumsum() - lengths
    times = np.arange(len(rewards)) - starts.repeat(lengths)
    return np.add.reduceat(rewards * (gamma ** np.arange(lengths.max()))[times], starts)


def return_floor(reward_min: float, gamma: float, horizon: int) -> float:
    """The least that an episode can return. It may end early, so positive rewards add nothing."""
    return min(0.0, reward_min) * float(np.sum(gamma ** np.arange(horizon)))


def clopper_pearson(successes: int, trials: int, delta: float) -> float:
    return float(scipy.special.betaincinv(successes, trials - successes + 1, delta)) if successes else 0.0


def betting_bound(pilot: np.ndarray, returns: np.ndarray, floor: float, delta: float) -> float:
    """A lower bound on the mean, by betting against each candidate value m (Waudby-Smith and Ramdas).

    If the true mean is at most m, the wealth prod(1 + bet (G - m)) is a non-negative supermartingale, so it reaches
    1 / delta with probability at most delta (Ville). Each bet aims at what is still needed (Voracek and Orabona).
    """
    n, scale = len(returns), float(np.sum((pilot - floor) / len(pilot)))
    if scale <= 0:
        return floor
    with np.errstate(divide="ignore", over="ignore"):
        # From here on the floor is 0 and the pilot's mean is 1. The cap only lowers returns, and keeps squares finite.
        gains = np.minimum((np.concatenate([pilot, returns]) - floor) / scale, 1e100)
        counts = np.arange(1, len(gains) + 1)
        variances = np.maximum(np.square(gains - 1).cumsum() / counts - ((gains - 1).cumsum() / counts) ** 2, 1e-300)
        unit = max(math.sqrt(variances[len(pilot) - 1] / n), 1 / n)
        # From the floor to 9, and densest within a standard error of the pilot's mean. No bet can lose all the wealth.
        candidates = 1 + unit * np.sinh(np.linspace(-math.asinh(1 / unit), math.asinh(8 / unit), 1025))[1:]
        need, cap = np.full(len(candidates), math.log(1 / delta)), 0.99 / candidates
        for t, (gain, variance) in enumerate(zip(gains[len(pilot) :], variances[len(pilot) - 1 : -1], strict=True)):
            bet = np.minimum(np.sqrt(np.maximum(need, 0) * (2 / ((n - t) * variance))), cap)
            need -= np.log1p(bet * (gain - candidates))
    # Only the unbroken run of refuted candidates counts, which is why their number needs no correction.
    refuted = int(np.logical_and.accumulate(need <= 0).sum())
    return floor + scale * float(candidates[refuted - 1]) if refuted else floor


def below_floor(returns: np.ndarray, floor: float) -> bool:
    return bool(returns.min() < floor - 1e-6 * abs(floor))


def mean_bound(pilot: np.ndarray, returns: np.ndarray, floor: float, delta: float) -> tuple[str, float | None]:
    """The method, which the pilot alone chooses, and its bound: None if a return proves the floor false."""
    withheld = below_floor(pilot, floor) or below_floor(returns, floor)
    pilot, returns = np.maximum(pilot, floor), np.maximum(returns, floor)
    values = np.unique(pilot)
    if len(values) == 2 and values[0] == floor:
        share = clopper_pearson(int((returns >= values[1]).sum()), len(returns), delta)
        return "clopper-pearson", None if withheld else floor + float(values[1] - floor) * share
    return "betting", None if withheld else betting_bound(pilot, returns, floor, delta)


def quantile_bound(returns: np.ndarray, level: float, delta: float) -> float | None:
    """A return that all but `level` of episodes reach; None if there are too few episodes to tell."""
    rank = int((scipy.special.bdtr(np.arange(len(returns)), len(returns), level) <= delta).sum())
    return float(np.sort(returns)[rank - 1]) if rank else None


# ======================================================================================================================
# Nothing below is needed to understand or change the algorithm.
# ======================================================================================================================


# ---------------------------------------------------------------------------------------------- replay storage and Adam


class ReplayBuffer:
    """A ring with one row for each observation. A row also holds the action and reward that led to it, so a
    transition is a row and the one before, and an episode's first row is never drawn."""

    def __init__(self, size: int, env: gym.Env, device: torch.device) -> None:
        discrete = isinstance(env.action_space, gym.spaces.Discrete)
        actions, features = gym.spaces.flatdim(env.action_space), gym.spaces.flatdim(env.observation_space)
        fields: list[Any] = [
            ("obs", np.int64) if kind_of(env) == "table" else ("obs", np.float32, (features,)),
            ("action", np.int64) if discrete else ("action", np.float32, (actions,)),
            ("reward", np.float32),
            ("mask", bool, (actions if discrete else 0,)),
            ("terminated", bool),
            ("first", bool),
        ]
        row = np.dtype(fields, align=True)
        require_memory(size * row.itemsize, "The replay buffer", "lower --buffer-size")
        self.rows, self.size, self.device = np.zeros(size, row), size, device
        self.written = 0  # rows ever added; row n lives at n % size
        self.files: list[tuple[int, int]] = []  # the spans of rows that are on disk

    def add(
        self, obs: Any, mask: np.ndarray, action: Any = 0, reward: float = 0, done: bool = False, first: bool = False
    ) -> None:
        self.rows[self.written % self.size] = (obs, action, reward, mask, done, first)
        self.written += 1

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The numbers of random rows that end a transition."""
        oldest = max(self.written - self.size, 0) + 1  # the row before this one has no predecessor
        numbers = rng.integers(oldest, self.written, count)
        redraw = np.flatnonzero(self.rows["first"][numbers % self.size])
        while len(redraw):
            numbers[redraw] = rng.integers(oldest, self.written, len(redraw))
            redraw = redraw[self.rows["first"][numbers[redraw] % self.size]]
        return numbers

    def sample(self, count: int, rng: np.random.Generator) -> Batch:
        index = self.draw(count, rng) % self.size
        old, new = self.rows.take(index - 1), self.rows.take(index)
        columns = old["obs"], old["mask"], new["action"], new["reward"], new["terminated"], new["obs"], new["mask"]
        return Batch(*(torch.as_tensor(column.copy(), device=self.device) for column in columns))

    def sample_sums(self, count: int, rng: np.random.Generator, n: int, gamma: float) -> NStepBatch:
        """Stretches of n steps, or fewer where the episode ends or the newest row is reached."""
        numbers = self.draw(count, rng)[:, None] + np.arange(n)  # (B, n)
        rows, index = self.rows, numbers % self.size
        within = np.logical_and.accumulate((numbers < self.written) & ~rows["first"][index], axis=1)
        reward, steps = (rows["reward"][index] * within) @ gamma ** np.arange(n), within.sum(1)
        old, new, last = index[:, 0] - 1, index[:, 0], (index[:, 0] + steps - 1) % self.size
        columns = rows["obs"][old], rows["mask"][old], rows["action"][new], reward.astype(np.float32)
        ends = rows["terminated"][last], rows["obs"][last], rows["mask"][last]
        batch = NStepBatch(*(torch.as_tensor(column, device=self.device) for column in (*columns, *ends)))
        batch.discount = torch.as_tensor(gamma**steps, dtype=torch.float32, device=self.device)
        return batch

    def last_reward(self) -> float:
        return float(self.rows["reward"][(self.written - 1) % self.size])

    def observations(self, count: int, rng: np.random.Generator) -> Tensor:
        return torch.as_tensor(self.rows["obs"][rng.integers(min(self.written, self.size), size=count)])

    def observations_since(self, row: int) -> Tensor:
        return torch.as_tensor(self.rows["obs"][np.arange(row, self.written) % self.size], device=self.device)

    def save(self, folder: Path) -> list[tuple[int, int]]:
        """Write only the rows that are new, in files of at most 32 MB, and return the spans that are still needed."""
        oldest = self.written - self.size
        start = max(self.files[-1][1] if self.files else 0, oldest)
        folder.mkdir(exist_ok=True)
        while start < self.written:
            rows = self.rows[start % self.size :][: min(self.written - start, 2**25 // self.rows.itemsize + 1)]
            write_torch(folder / f"{start}-{start + len(rows)}.pt", {"rows": torch.from_numpy(rows.view(np.uint8))})
            self.files.append((start, start + len(rows)))
            start += len(rows)
        self.files = [span for span in self.files if span[1] > oldest]
        return self.files

    def load(self, folder: Path, files: list[tuple[int, int]]) -> None:
        self.files = files
        for start, self.written in files:
            rows = read_torch(folder / f"{start}-{self.written}.pt")["rows"].numpy().view(self.rows.dtype)
            self.rows[start % self.size :][: self.written - start] = rows


class Adam:
    """torch's fused Adam kernel, called directly: at this size torch.optim's bookkeeping costs more than it does."""

    def __init__(self, weights: Iterable[Tensor], lr: float, beta1: float = 0.9, eps: float = 1e-8) -> None:
        self.weights, self.lr = list(weights), lr
        self.options: dict[str, Any] = dict(
            beta1=beta1, beta2=0.999, eps=eps, weight_decay=0, amsgrad=False, maximize=False
        )
        self.means, self.squares = ([torch.zeros_like(weight) for weight in self.weights] for _ in range(2))
        self.steps = torch.zeros((), device=self.weights[0].device)
        self.state = [self.steps, *self.means, *self.squares]

    def step(self, gradients: Iterable[Tensor]) -> None:
        gradients, steps = [gradient.contiguous() for gradient in gradients], [self.steps.add_(1)] * len(self.weights)
        torch.set_flush_denormal(True)  # the averages of dead units decay into denormals, which are slow
        torch._fused_adam_(self.weights, gradients, self.means, self.squares, [], steps, lr=self.lr, **self.options)
        torch.set_flush_denormal(False)  # the environment's arithmetic stays as it is in deployment


def descend(loss: Tensor, *optimizers: Adam) -> None:
    """One step down the loss. Autograd computes no gradient but those of the optimizers' weights."""
    weights = [weight for optimizer in optimizers for weight in optimizer.weights]
    gradients = iter(torch.autograd.grad(loss, weights, materialize_grads=True))
    for optimizer in optimizers:
        optimizer.step(next(gradients) for _ in optimizer.weights)


@contextlib.contextmanager
def onednn_products(wanted: bool) -> Iterator[None]:
    """Allowing bfloat16 makes torch multiply with oneDNN, which stays in float32 unless the processor has AMX."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    matmul.fp32_precision = "bf16" if wanted else before
    try:
        yield
    finally:
        matmul.fp32_precision = before  # so a policy acts, and is tested, in plain float32


def frozen(policy: Any) -> Any:
    """A copy of a policy on the CPU, which training no longer changes."""
    twin = copy.copy(policy)
    vars(twin).pop("numpy_net", None)  # it looks at the original's weights
    twin.net, twin.device = copy.deepcopy(policy.net).cpu().requires_grad_(False).eval(), torch.device("cpu")
    return twin


def in_numpy(net: nn.Module) -> Callable[[np.ndarray], np.ndarray] | None:
    """A plain MLP as a function of one input, at a quarter of torch's cost per call. None for any other network.

    The function shares the network's memory, and so follows its training.
    """
    kinds = [type(layer) for layer in net.modules()]
    standard = [x.numpy() for x in net.buffers()] if kinds[1:2] == [Normalize] else None  # mean, var and count
    del kinds[1 : 2 if standard else 1]
    if kinds != [nn.Sequential, *[nn.Linear, nn.ReLU] * (len(kinds) // 2 - 1), nn.Linear]:
        return None
    layers = [(layer.weight.detach(), layer.bias) for layer in net.children() if isinstance(layer, nn.Linear)]
    first, *rest = [(weight.numpy(), 0 if bias is None else bias.detach().numpy()) for weight, bias in layers]

    def outputs(x: np.ndarray) -> np.ndarray:
        if standard:
            x = np.minimum(np.maximum((x - standard[0]) / np.sqrt(standard[1] + 1e-8), -10), 10)
        x = first[0] @ x + first[1]
        for weight, bias in rest:
            x = weight @ np.maximum(x, 0) + bias
        return x

    return outputs


# --------------------------------------------------------------------------------------------------------- environments


EnvFn = Callable[..., gym.Env]


def look_here_first() -> None:
    """Import the user's modules from the current folder, ahead of any others of the same name."""
    sys.path[:] = [os.getcwd(), *(path for path in sys.path if path != os.getcwd())]


def seed_for(*key: int | str) -> int:
    """A 63-bit seed from (run seed, purpose, cycle or attempt, episode), so that no two purposes share an episode."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()) >> 1


def episode_seed(env: gym.Env, *key: Any) -> int:
    """`seed_for`, or 31 bits where the environment takes no more. Those are counted out, or some would coincide."""
    if "short_seeds" not in vars(env.unwrapped):
        return seed_for(*key)
    *series, number = key
    seed = (seed_for(*series) + (number if isinstance(number, int) else seed_for(number)) * 0x9E3779B1) % 2**29
    return {"cycle": 1, "final": 2, "certify": 3}.get(key[1], 0) << 29 | seed ^ seed >> 15


class SeedsEverything(gym.Wrapper):
    """Seeds the global generators at each reset. A policy or environment that draws from them then plays episode i
    alike in any worker, and two workers never draw the same numbers."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        random.seed(seed_for(str(seed), "random"))
        np.random.seed(divmod(seed_for(str(seed), "numpy"), 2**32))
        torch.default_generator.manual_seed(seed_for(str(seed), "torch"))
        return super().reset(seed=seed, options=options)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Whatever happens inside takes nothing from the global generators."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class MaskInInfo(gym.Wrapper):
    """Puts what the environment's `action_masks()` says where a policy can see it."""

    def masked(self, info: dict[str, Any]) -> dict[str, Any]:
        return {"action_mask": self.env.get_wrapper_attr("action_masks")()} | info

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed, options=options)
        return obs, self.masked(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, terminated, truncated, info if terminated else self.masked(info)


def has_mask(observation_space: gym.Space) -> bool:
    return isinstance(observation_space, gym.spaces.Dict) and "action_mask" in observation_space.spaces


def check_seeding(env: gym.Env) -> None:
    """Find out whether the environment takes long seeds. One that hands them to np.random.seed or to C does not."""
    env.reset(seed=0)
    try:
        env.reset(seed=2**63 - 1)
    except Exception:
        vars(env.unwrapped)["short_seeds"] = True


def adapted(env: gym.Env, masks: bool) -> gym.Env:
    """A new environment, ready for our seeds and, with `masks`, for our way of reading them."""
    check_seeding(env)
    masks &= isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
    wanted = masks and env.has_wrapper_attr("action_masks") and not has_mask(env.observation_space)
    return MaskInInfo(env) if wanted else env


def registered(name: str) -> dict[str, Any]:
    """The registry's entries for an id, with or without its version, in a form that another process can use."""
    specs: dict[str, Any] = {
        key: copy.copy(spec) for key, spec in gym.registry.items() if name in (key, key.rpartition("-v")[0])
    }
    for spec in specs.values():
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
            spec.entry_point = gym.envs.registration.load_env_creator(spec.entry_point)
    return specs


def env_factory(env_id: str, env_kwargs: dict[str, Any]) -> EnvFn:
    """A function that makes the environment in any process, even if only this one has it registered."""
    module, _, name = env_id.rpartition(":")
    if module:
        look_here_first()

    def import_modules() -> None:
        if name.startswith("Sepsis/"):
            with contextlib.redirect_stderr(io.StringIO()):  # it imports the old Gym, which prints a notice
                importlib.import_module("icu_sepsis")
            warnings.filterwarnings("ignore", ".*The infos returned by")  # it reuses its lists, and we copy them
        if module:
            importlib.import_module(module)

    import_modules()
    specs = registered(name)
    if not specs:
        known = {key.lower(): key for key in sorted([*gym.registry, "Sepsis/ICU-Sepsis-v2"])}
        nearest = difflib.get_close_matches(name.lower(), known, n=1)
        hint = f"Did you mean {known[nearest[0]]}?" if nearest else "Name your own as module:Name-v0."
        refuse(f"there is no environment {name!r}. {hint}")

    def make_env(**overrides: Any) -> gym.Env:
        import_modules()
        gym.registry.update(specs)
        if "mujoco" in sys.modules or any("envs.mujoco" in str(spec.entry_point) for spec in specs.values()):
            mujoco = importlib.import_module("mujoco")  # without a handler, it leaves a MUJOCO_LOG.TXT in this folder
            mujoco.set_mju_user_warning(mujoco.get_mju_user_warning() or warnings.warn)
        return gym.make(name, **env_kwargs | overrides)

    return make_env


def wrappers(env: gym.Env) -> list[gym.Wrapper]:
    return [env, *wrappers(env.env)] if isinstance(env, gym.Wrapper) else []


def wrapper_names(env: gym.Env) -> list[str]:
    return [type(layer).__name__ for layer in wrappers(env) if not isinstance(layer, MaskInInfo)]


def own_wrappers(names: list[str]) -> list[str]:
    """Without those of gym.make, which come and go with how the time limit is set."""
    return [name for name in names if name not in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")]


def time_limits(env: gym.Env) -> list[int]:
    return [layer._max_episode_steps for layer in wrappers(env) if isinstance(layer, gym.wrappers.TimeLimit)]


def training_env(args: Args, env_fn: EnvFn | None) -> tuple[gym.Env, EnvFn, bool]:
    """The training environment, a function that makes more of it, and whether its time limit is our default."""
    if env_fn and args.env_kwargs:
        refuse("env_kwargs would not reach the environment: pass them inside env_fn.")
    base, given = env_fn or env_factory(args.env_id, args.env_kwargs), args.max_episode_steps and not args.default_limit
    options = {"max_episode_steps": args.max_episode_steps} if given and not env_fn else {}
    env = base(**options, **({"render_mode": "rgb_array"} if args.capture_video and not env_fn else {}))
    limits, masks = time_limits(env), getattr(args, "action_mask", False) is not False
    if not limits and not given:
        cure = "--max-episode-steps sets another, and its episodes' true length gives the tightest bound"
        say(f"note: the environment has no TimeLimit, so it gets 1,000 steps; {cure}.")
    limit = args.max_episode_steps or min(limits, default=1_000)
    if limit > min(limits, default=limit):
        refuse(f"the time limit is to be {limit}, but the environment's own TimeLimit ends episodes at {min(limits)}.")

    def finished(env: gym.Env) -> gym.Env:
        return adapted(env, masks) if limit in limits else gym.wrappers.TimeLimit(adapted(env, masks), limit)

    def make_env() -> gym.Env:
        gym.registry.update(specs)  # for an env_fn that makes an id which the calling program registered
        return finished(base(**options))

    specs = registered(env.unwrapped.spec.id) if env_fn and env.unwrapped.spec else {}
    return finished(env), make_env, not limits and not given


def open_env(args: Args, env_fn: EnvFn | None) -> tuple[gym.Env, EnvFn]:
    """`training_env`, for programs that want `args` filled in with the time limit."""
    env, make_env, args.default_limit = training_env(args, env_fn)
    args.max_episode_steps = min(time_limits(env))
    return env, make_env


def another_env(env: gym.Env, make_env: EnvFn) -> gym.Env:
    other = make_env()
    if other.unwrapped is env.unwrapped:
        refuse("env_fn returned the same environment twice: it must build a new one each time.")
    return other


def kind_of(env: gym.Env) -> str:
    """Which networks and which row of DEFAULTS an environment gets."""
    if isinstance(env.action_space, gym.spaces.Box):
        return "box"
    return "table" if isinstance(env.observation_space, gym.spaces.Discrete) else "vector"


def describe_space(space: gym.Space) -> dict[str, Any]:
    """A space as plain data, for policy.pt."""
    if isinstance(space, gym.spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, gym.spaces.Box):
        return {"type": "Box", "low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}
    if isinstance(space, gym.spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, gym.spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    if isinstance(space, gym.spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe_space(part) for part in space.spaces]}
    if isinstance(space, gym.spaces.Dict):
        return {"type": "Dict", "spaces": [[key, describe_space(part)] for key, part in space.spaces.items()]}
    cure = "keep only the parts that are numbers, with gymnasium.wrappers.FilterObservation or TransformObservation"
    refuse(f"the space {space} is not supported: {cure}.")


def build_space(description: dict[str, Any]) -> gym.Space:
    """The inverse of `describe_space`."""
    if description["type"] == "Discrete":
        return gym.spaces.Discrete(description["n"], start=description["start"])
    if description["type"] == "Box":
        low, high = (np.array(description[side], description["dtype"]) for side in ("low", "high"))
        return gym.spaces.Box(low, high, dtype=description["dtype"])
    if description["type"] == "MultiDiscrete":
        return gym.spaces.MultiDiscrete(description["nvec"], start=description["start"])
    if description["type"] == "MultiBinary":
        return gym.spaces.MultiBinary(description["shape"])
    if description["type"] == "Tuple":
        return gym.spaces.Tuple([build_space(part) for part in description["spaces"]])
    return gym.spaces.Dict([(key, build_space(part)) for key, part in description["spaces"]])


def flatten(space: gym.Space, obs: Any) -> np.ndarray:
    """A float32 copy of an observation: the environment may reuse its array."""
    features = np.array(obs if isinstance(space, gym.spaces.Box) else gym.spaces.flatten(space, obs), np.float32)
    if not np.isfinite(features).all():
        raise RunError("the environment gave an observation that is NaN or infinite")
    return features.ravel()


def finite_reward(reward: Any) -> float:
    value = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    if not math.isfinite(value):
        raise RunError(f"the environment gave a reward of {value}")
    return value


# -------------------------------------------------------------------------------------------------- ICU-Sepsis's tables


def is_plain_sepsis(env: gym.Env) -> bool:
    """Whether this is ICU-Sepsis as its package builds it, so that its published rewards are the ones paid."""
    layers = {type(layer).__module__ + "." + type(layer).__name__ for layer in [*wrappers(env), env.unwrapped]}
    harmless = {f"gymnasium.wrappers.common.{name}" for name in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")}
    return layers - harmless == {
        "icu_sepsis.wrappers.two_d_actions.FlattenActionWrapper",
        "icu_sepsis.envs.sepsis.ICUSepsisEnv",
    }


def published_reward_min(env: Any) -> float | None:
    return float(env.unwrapped.dynamics["r_mat"].min()) if is_plain_sepsis(env) else None


def tables_match_step(env: Any) -> bool:
    return is_plain_sepsis(env) and env.unwrapped._inadmissible_action_strategy == "mean"


def sample_sepsis(
    env: Any, numbers: range, policy: Any, key: tuple, horizon: int, posterior: Sequence[Tensor] = ()
) -> Episodes:
    """`play_episodes` for ICU-Sepsis, with all episodes at once from its tables. Only a cycle's bounds use this."""
    tables, rng, count = env.unwrapped.dynamics, np.random.default_rng(seed_for(*key, numbers.start)), len(numbers)
    states, actions, _ = tables["tx_mat"].shape
    if "transitions" not in vars(env):
        # Row r of the transition table takes up (r, r + 1], so that one sorted search draws from any rows.
        rows, outcomes = tables["tx_mat"].reshape(-1, states).nonzero()
        chances = tables["tx_mat"].reshape(-1, states).cumsum(1)
        env.transitions = rows + chances[rows, outcomes] / chances[rows, -1], outcomes
    edges, outcomes = env.transitions
    masks = np.array([policy.observe(0, {"admissible_actions": listed})[1] for listed in tables["admissible_actions"]])
    terminal = np.array([env.unwrapped._is_terminal_state(state) for state in range(states)])
    weights = policy.outputs(slice(None))
    mean, std = (part.numpy().reshape(weights.shape) for part in posterior) if posterior else (weights, 0 * weights)

    chosen = np.full((count, states), -1, dtype=np.int8)  # an episode draws a state's row of theta once, and keeps it
    rewards, lengths = np.zeros((count, horizon)), np.zeros(count, dtype=int)
    live, state = np.arange(count), rng.choice(states, count, p=tables["d_0"])
    for t in range(horizon):
        fresh = chosen[live, state] < 0
        new = state[fresh]
        theta = mean[new] + std[new] * rng.standard_normal((len(new), actions), dtype=np.float32)
        chosen[live[fresh], new] = policy.best(theta, masks[new])
        action = chosen[live, state]
        following = outcomes[edges.searchsorted(state * actions + action + rng.uniform(1e-11, 1, len(live)))]
        rewards[live, t], lengths[live] = tables["r_mat"][state, action, following], t + 1
        live, state = live[~terminal[following]], following[~terminal[following]]
    return rewards[np.arange(horizon) < lengths[:, None]], lengths


# --------------------------------------------------------------------------------------------- independence of episodes


def as_bytes(value: Any) -> bytes:
    """An observation or action of any space, in a form that can be compared."""
    if isinstance(value, dict | tuple):
        return b"".join(map(as_bytes, value.values() if isinstance(value, dict) else value))
    with contextlib.suppress(ValueError):
        if (array := np.asarray(value)).dtype != object:
            return array.tobytes()
    return b""


class Transcript(gym.Wrapper):
    """Notes 8 bytes of hash for each answer of the environment and each action, in turn."""

    def note(self, value: Any) -> None:
        self.text += hashlib.blake2b(as_bytes(value), digest_size=8).digest()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.text, result = bytearray(), super().reset(seed=seed, options=options)
        self.note(result[0])
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self.note(action)
        self.note((result := super().step(action))[:4])
        return result


def fingerprint(env: gym.Env, numbers: range, policy: Any, seed: int, horizon: int) -> bytes:
    """The transcript of a trial episode, as a job for `Workers`."""
    transcript = Transcript(SeedsEverything(env))
    play(transcript, policy, episode_seed(env, seed, "trial", numbers.start), horizon)
    return bytes(transcript.text)


def own_generators(env: gym.Env) -> bytes:
    """The state of the environment's generators. One that `reset` does not seed may show only in rare episodes."""
    values = [value for layer in [*wrappers(env), env.unwrapped] for value in vars(layer).values()]
    return pickle.dumps([x for x in values if type(x) in (np.random.Generator, np.random.RandomState, random.Random)])


def share_a_world(env: gym.Env, other: gym.Env, trial: Callable[[gym.Env, range], bytes]) -> bool:
    """Whether resetting `other` changes an episode of `env`, as where both drive one simulator."""

    seeds = iter(range(3))  # a reset before each of the first steps

    class Disturbed(gym.Wrapper):
        def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
            for seed in itertools.islice(seeds, 1):
                with keeping_random_state():
                    other.reset(seed=seed)
            return super().step(action)

    with keeping_random_state():
        return trial(Disturbed(env), range(0)) != trial(env, range(0)) == trial(env, range(0))


ONE_SCENARIO = "the environment has a single scenario (all episodes were one scenario, whatever their seed)"


def check_independence(workers: "Workers", trial: Callable[[gym.Env, range], bytes], *others: gym.Env) -> list[str]:
    """Play a few seeds twice, then in other copies of the environment. Returns what the certificate has to assume.

    Where episodes do not repeat, each worker might replay the same draws, so all are played in one copy from now on.
    """
    env, played = workers.env, list[bytes]()
    while len(played) < 3 or (len(played) < 20 and sum(map(len, played)) < 16 * 500):  # more seeds, if they are short
        numbers = range(len(played), len(played) + 1)
        first, second = ((workers.here(trial, env, numbers), own_generators(env)) for _ in range(2))
        if first != second:
            workers.play_alone()
            entry = len(os.path.commonprefix([first[0], second[0]])) // 8
            who, cure = "environment", "draw all that is random from self.np_random, and clear all state in reset"
            if entry % 2 and first[0] != second[0]:
                who, cure = "policy", "give it a reset() method that clears its state"
            return [f"episodes are independent (although one seed gave two different episodes, by the {who}: {cure})"]
        played.append(first[0])
    with keeping_random_state():
        check_copies(workers, trial, played, others)
    if any(workers.ask(cloudpickle.dumps(trial), range(0)) != played[0] for _ in workers.processes):
        cure = "Draw all that is random in reset, from self.np_random, and pass settings as arguments, not in globals"
        refuse(f"a worker's environment is not the same as this one. {cure}.")
    workers.reference = played[0]
    return [ONE_SCENARIO] if len(set(played)) == 1 else []


def check_copies(workers: "Workers", trial: Callable, played: list[bytes], others: Sequence[gym.Env]) -> None:
    """Two copies may agree by luck on what their constructor draws, so compare as many as a second allows."""
    deadline = time.monotonic() + 1
    for count in range(20):
        try:
            other = others[count] if count < len(others) else workers.make_env()
        except Exception:  # a simulator with one licence, or with two
            return workers.play_alone()
        if count == 0 and workers.here(lambda env, _: share_a_world(env, other, trial), workers.env):  # noqa: B023
            workers.spare.append(other)  # closing it could end the simulator
            return workers.play_alone()
        number = count % len(played)
        same = workers.here(trial, other, range(number, number + 1)) == played[number]
        if count >= len(others):
            other.close()
        if not same:
            cure = "Draw all that is random in reset, from self.np_random, and nothing in the constructor; "
            cure += "or fix the scenario by the constructor's arguments, or a seed set before it"
            refuse(f"two copies of the environment gave different episodes for one seed. {cure}.")
        if time.monotonic() > deadline:
            return None


def doubts_afterwards(workers: "Workers | None", trial: Callable, doubts: list[str], returns: np.ndarray) -> list[str]:
    """What is left of `check_independence`'s doubts after the episodes, and whether the environment has drifted."""
    doubts = [doubt for doubt in doubts if doubt != ONE_SCENARIO or returns.min() == returns.max()]
    if workers and workers.reference:
        again = [workers.ask(cloudpickle.dumps(trial), range(0)) for _ in workers.processes]
        if set(again or [workers.here(trial, workers.env)]) != {workers.reference}:
            doubts.append("episodes are independent (although a seed gave another episode after them than before)")
    return doubts


# ------------------------------------------------------------------------------------------------------ rollout workers


PATIENCE = 60.0  # seconds in one call of the environment before that counts as a hang


@contextlib.contextmanager
def watching_for_hangs() -> Iterator[None]:
    """Name a `step` or `reset` that does not return, and let a signal end the process even while C code hangs."""
    watched, (ours, theirs) = threading.get_ident(), socket.socketpair()
    callers = [frame for frame, _ in traceback.walk_stack(sys._getframe())]

    def watch() -> None:
        call, since, told, number = None, 0.0, False, 0
        while (news := ours.recv(1) if select.select([ours], [], [], 1)[0] else b"") != b"\0":
            number = news[0] if news and news[0] in (signal.SIGINT, signal.SIGTERM) else number
            stack = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[watched]) if frame not in callers]
            outermost = next((frame for frame in stack[::-1] if frame.f_code.co_name in ("step", "reset")), None)
            if outermost is None or outermost is not call:
                call, since, told = outermost, time.monotonic(), False
            elif (waited := time.monotonic() - since) > (PATIENCE / 4 if number else math.inf if told else PATIENCE):
                place = f"line {stack[0].f_lineno} of {stack[0].f_code.co_filename}, in process {os.getpid()}"
                text = f"warning: the environment's {call.f_code.co_name} has hung for {waited:.0f} s at {place}.\n"
                told = bool(os.write(2, text.encode()))
                if number:
                    os._exit(128 + number)

    with ours, theirs, contextlib.ExitStack() as stack:
        theirs.setblocking(False)
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(theirs.fileno()))
        (thread := threading.Thread(target=watch, daemon=True)).start()
        stack.callback(thread.join)
        stack.callback(theirs.send, b"\0")
        yield


def serve(pipe: Connection, make_env: EnvFn) -> None:
    """A worker's life: run each job on its own environment, and answer with (error, result)."""

    def end_with_parent() -> None:
        os.read(0, 1)  # returns when the parent's end closes, even after kill -9
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    os.nice(10)  # training comes first, but a busy machine must not starve the workers
    torch.set_num_threads(1)
    with watching_for_hangs(), make_env() as env:
        while True:
            job, numbers = pipe.recv()
            try:
                pipe.send((None, cloudpickle.loads(job)(env, numbers)))
            except SystemExit:
                pipe.send(("the environment called exit() in a worker", None))
            except Exception as error:
                pipe.send((str(error) if isinstance(error, RunError) else traceback.format_exc(), None))


class Workers:
    """Processes that play numbered episodes. With none, `env` plays them in this process.

    They are plain subprocesses because multiprocessing would import the caller's program again in each of them.
    """

    BOOT = """if True:
        import os, signal, sys
        from multiprocessing.connection import Connection
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)
        pipe = Connection(int(sys.argv[1]))
        try:
            sys.path[:] = pipe.recv()
            serve, make_env = pipe.recv()
            serve(pipe, make_env)
        except (EOFError, ConnectionError):
            pass
        except BaseException as error:
            pipe.send((repr(error), None))
        os._exit(1)
    """

    def __init__(self, count: int, make_env: EnvFn, env: gym.Env) -> None:
        self.env, self.threads = env, futures.ThreadPoolExecutor(max(count, 1))
        self.processes: list[subprocess.Popen] = []
        self.idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self.tasks: list[Any] = []
        self.make_env, self.alone, self.reference = make_env, False, b""  # see `check_independence`
        self.spare: list[gym.Env] = []  # copies that must stay open until the end
        try:
            for _ in range(count):
                ours, theirs = multiprocessing.Pipe()
                command = [sys.executable, "-P", "-c", self.BOOT, str(theirs.fileno())]
                one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
                with theirs:
                    process = subprocess.Popen(
                        command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=one_thread
                    )
                self.processes.append(process)
                ours.send(sys.path)
                ours.send_bytes(cloudpickle.dumps((serve, make_env)))
                self.idle.put(ours)
            for _ in range(count):  # each is tried now, and not hours into the run
                self.ask(cloudpickle.dumps(lambda env, numbers: None), range(0))
        except BaseException:
            self.close()
            raise

    def ask(self, job: bytes, numbers: range) -> Any:
        pipe = self.idle.get()
        try:
            with contextlib.suppress(ConnectionError):  # a worker that has ended may have said why
                pipe.send((job, numbers))
            while not pipe.poll(0.2):  # a process that the environment forked could keep a dead worker's end open
                if any(process.poll() is not None for process in self.processes) and not pipe.poll():
                    raise EOFError
            error, result = pipe.recv()
        except (EOFError, OSError):
            error = "a rollout worker died (a crash in the environment? If memory ran out, use fewer workers)"
        finally:
            self.idle.put(pipe)
        if error:
            raise RunError(error)
        return result

    def here(self, job: Callable[[gym.Env, range], Any], env: gym.Env, numbers: range = range(0)) -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as in a worker, for the same rounding
        try:
            with keeping_random_state():
                return job(env, numbers)
        finally:
            torch.set_num_threads(threads)

    def start(self, job: Callable[[gym.Env, range], Any], episodes: int, chunks: int = 100) -> None:
        size = max(math.ceil(episodes / chunks), min(episodes // 10, 5))
        spans = [range(episodes)[first : first + size] for first in range(0, episodes, size)]
        if self.processes:
            pickled = cloudpickle.dumps(job)
            self.tasks = [self.threads.submit(self.ask, pickled, span) for span in spans]
        else:
            self.tasks = [functools.partial(self.here, job, self.env, span) for span in spans]

    def busy(self) -> bool:
        if any(process.poll() is not None for process in self.processes):
            raise RunError("a rollout worker died (a crash in the environment? If memory ran out, use fewer workers)")
        return bool(self.processes) and not all(task.done() for task in reversed(self.tasks))

    def gather(self, cancelled: Callable[[], Any] = bool, label: str | None = None) -> tuple[np.ndarray, ...] | None:
        """Wait for the episodes, in the order of their numbers and not as they finish. None if cancelled."""
        parts = []
        for task in tqdm(self.tasks, label, leave=False, disable=None if label else True, unit="chunk"):
            while self.processes and not cancelled() and not futures.wait([task], timeout=0.1).done:
                pass
            if cancelled():
                return None
            parts.append(task.result() if self.processes else task())
        self.tasks = []
        return tuple(np.concatenate(column) for column in zip(*parts, strict=True))

    def play_alone(self) -> None:
        """End the processes, and leave all episodes to `env`."""
        while not self.tasks and not self.idle.empty():
            self.idle.get().close()  # an idle worker then closes its environment
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0 if self.tasks else 2)
            process.kill()
            process.communicate()
        self.processes, self.alone = [], True

    def close(self) -> None:
        self.play_alone()
        self.threads.shutdown(cancel_futures=True)
        for env in {self.env, *self.spare}:
            env.close()


def tried_workers(args: Args, env: gym.Env, make_env: EnvFn, trial: Callable) -> tuple[Workers, list[str]]:
    """Workers that have passed the trials, and the doubts that remain. They may have to use the training `env`."""
    with explained_failures(), contextlib.ExitStack() as stack:
        try:
            other, count = another_env(env, make_env), args.pb_workers
        except Exception:  # a simulator with one licence
            other, count = env, 0
        try:
            workers = Workers(count, make_env, other)
        except Exception as error:
            refuse(f"the rollout workers could not start ({error}). --pb-workers 0 runs without them.")
        stack.callback(workers.close)
        with watching_for_hangs():
            doubts = check_independence(workers, trial, *[env] * (other is not env))
        if workers.alone or other is env:  # its draws go on from training's, and so are new
            workers.play_alone()
            workers.env, workers.spare = env, [other]
            say("note: test episodes are played in the training environment, between its episodes, with no workers.")
        if args.threshold is None and (fault := not_taken_on(args, doubts)):
            print(f"warning: this run will give no bound: {fault}.", file=sys.stderr)
        stack.pop_all()
    return workers, doubts


def play_whole(env: Any, numbers: range, policy: Any, key: tuple, args: Args) -> tuple[np.ndarray, ...]:
    """`play_episodes` at full length, and which of them a time limit of our own choosing cut short."""
    limit, ours = args.max_episode_steps, args.default_limit  # one more step, without our TimeLimit, tells
    rewards, lengths = play_episodes(env.env if ours else env, numbers, policy, key, limit + ours)
    return np.delete(rewards, lengths.cumsum()[lengths > limit] - 1), lengths.clip(max=limit), lengths > limit


# ---------------------------------------------------------------------------------------------- a certificate's wording


def round_down(value: float, digits: int = 5) -> str:
    rounded = decimal.Context(digits, decimal.ROUND_FLOOR).create_decimal(repr(float(value) + 0.0)).normalize()
    return f"{rounded:,f}" if abs(rounded.adjusted()) < 12 else f"{rounded:e}"


def confidence(delta: float) -> str:
    digits = min(15, 3 - math.floor(math.log10(delta)))
    return round_down(float(100 - 100 * decimal.Decimal(repr(delta))), digits) + "%"


TRUE_FLOOR = "a floor must come from the reward's definition, not from the returns seen"


OWN_LIMIT = "set --max-episode-steps, here or in certify.py"


def add_circumstances(claim: Claim, certifier: Certifier, returns: np.ndarray) -> None:
    """Where the episodes came from, and what is in doubt about them."""
    args, workers = certifier.args, certifier.workers
    claim.env_id, claim.env_kwargs, claim.seed = args.env_id, args.env_kwargs, args.seed
    claim.from_env_fn, claim.wrappers = args.from_env_fn, wrapper_names(workers.env)
    claim.assumptions += doubts_afterwards(None if claim.cycle else workers, certifier.trial, certifier.doubts, returns)
    if fault := not_taken_on(args, claim.assumptions):
        claim.withheld, claim.in_doubt = fault, True


IGNORES_MASKS = "the policy may play actions that the environment forbids (as its masks were ignored)"


def gives_masks(env: gym.Env) -> bool:
    info = env.reset(seed=0)[1]
    in_info = bool(info.keys() & {"action_mask", "admissible_actions"} or unread_masks(info))
    return in_info or has_mask(env.observation_space) or env.has_wrapper_attr("action_masks")


def not_taken_on(args: Args, doubts: list[str]) -> str | None:
    """The doubts that no flag has taken on, each with its flag."""
    cures = []
    for doubt in doubts:
        if doubt == ONE_SCENARIO:
            cures += [f"--one-scenario, that {doubt}"] * (args.threshold is not None and not args.one_scenario)
        elif doubt.startswith("info["):
            cures += [f"--no-action-mask, that {doubt}"]
        elif doubt != IGNORES_MASKS and not args.assume_independent:
            cures += [f"--assume-independent, that {doubt}"]
    return f"only you can assume, by {'; and by '.join(cures)}" if cures else None


def looks_good_enough(returns: list[float], certifier: Certifier) -> bool:
    """Whether a test's returns clear the threshold by their own error, and by what a bound must give away."""
    args = certifier.args
    floor = certifier.floor(Claim("policy", args.max_episode_steps, 1.0, args.delta), 0)[0]
    values, k = np.maximum(returns, floor), len(certifier.state["attempts"]) + 1
    unseen = (values.mean() - floor) * math.log(k * (k + 1) / args.delta) / args.cert_episodes
    return bool(values.mean() - values.std() / math.sqrt(len(values)) - unseen >= args.threshold)


def in_words(facts: dict[str, Any]) -> dict[str, Any]:
    """The whole certificate: these facts, their `statement`, and when and with what it was made."""
    who = "a policy drawn from the posterior"
    if facts["subject"] == "policy":
        who = f"the actor frozen at step {facts['global_step']:,}" if facts["cycle"] else "this policy"
    where = facts["env_id"] + (" as your env_fn builds it" if facts["from_env_fn"] else "")
    where += f" with {json.dumps(facts['env_kwargs'])}" if facts["env_kwargs"] else ""
    discount = "undiscounted" if facts["gamma"] == 1 else f"discounted by {facts['gamma']}"
    claim, floor = (
        f"the average return of {who} on {where} (up to {facts['horizon']:,} steps, {discount})",
        facts["floor"],
    )
    assumptions, more = list(facts["assumptions"]), ""
    if facts["below_clip"]:
        share = round_down(-100 * facts["below_clip"]["upper_bound"], 3).removeprefix("-")  # an upper bound rounds up
        claim += f", clipped as max(return, {floor:.12g}),"
        more += f"; separately, at most {share}% of episodes return less than {floor:.12g}"
    else:
        source = {
            "declared": "as you declared",
            "environment": "as the environment's tables show",
        }[facts["floor_source"]]
        assumptions.insert(0, f"no episode can return less than {round_down(floor)} ({source})")
    if facts["delta_of_all"]:
        more += f"; this is attempt {facts['attempt']} of a run that tries until it passes, "
        more += f"and all of its attempts hold together with {confidence(facts['delta_of_all'])} confidence"
    elif (tries := facts["attempt"] or 1) > 1:
        together = confidence(min(1.0, tries * facts["delta"]))
        more += f"; this is the run's final certificate number {tries}, "
        more += f"and all {tries} hold together with {together} confidence"
    if facts["withheld"]:
        statement = f"No bound on {claim} is given: {facts['withheld']}."
    else:
        assumed = f", assuming that {' and that '.join(assumptions)}" if assumptions else ""
        bound = round_down(facts["lower_bound"])
        statement = f"With {confidence(facts['delta'])} confidence, {claim} is at least {bound}{assumed}{more}."
    kept = {
        name: value
        for name, value in facts.items()
        if name != "in_doubt"
        if value is not None or name not in ("cycle", "attempt", "delta_of_all")
    }
    made = dict(
        script=SCRIPT, date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"), versions=versions()
    )
    return {"format": FORMAT, "statement": statement} | kept | {"assumptions": assumptions} | made


def make_certificate(pilot: np.ndarray, returns: np.ndarray, assumptions: list[str], **facts: Any) -> dict[str, Any]:
    """`certificate_of`, for programs that give a claim's fields by name."""
    return facts | certificate_of(Claim.of(facts | {"assumptions": assumptions}), pilot, returns)


def report_cycle(certificate: dict[str, Any], paper: dict[str, Any], run: "Run") -> None:
    bound, step, outcome = certificate["lower_bound"], certificate["global_step"], certificate["statement"]
    ours = dict(lower_bound=bound, quantile=certificate["quantile"]["lower_bound"], delta=certificate["delta"])
    append_line(run.dir / "certificates.jsonl", certificate)
    run.log(prefixed("pac_bayes", paper) | prefixed("certificate", ours), step)
    if bound is not None:
        outcome = f"certified {round_down(bound)} ({confidence(ours['delta'])}, {certificate['floor_source']} floor)"
    say(
        f"cycle {certificate['cycle']}, step {step:,}, return over {certificate['horizon']} steps at gamma "
        f"{certificate['gamma']:g}: mean {paper['empirical_return']:.5g}, "
        f"paper's bound {round_down(paper['paper_bound'])}, {outcome}"
    )


def final_metrics(certificate: dict[str, Any]) -> dict[str, Any]:
    means = {name: certificate[name] for name in ("lower_bound", "mean_return")}
    return means | {"quantile": certificate["quantile"]["lower_bound"]}


def report(certificate: dict[str, Any]) -> int:
    """Print the final certificate, and return the exit code that it earns."""
    for warning in certificate.get("warnings", ()):
        print(f"warning: {warning}.", file=sys.stderr)
    say(f"\n{certificate['statement']}")
    say(f"The {certificate['episodes']:,} test episodes returned {certificate['mean_return']:,.5g} on average.")
    if (tail := certificate["quantile"]["lower_bound"]) is not None:
        sure = confidence(certificate["delta"])
        say(f"Separately, with {sure} confidence, at least 95% of such episodes return {round_down(tail)} or more.")
    if certificate["verdict"]:
        reach = "reaches" if certificate["verdict"] == "PASS" else "does not reach"
        clipped = ", for clipped returns," if certificate["floor_source"] == "clipped" else ""
        say(f"{certificate['verdict']}: the certificate{clipped} {reach} the threshold of {certificate['threshold']}.")
    return 3 if certificate["verdict"] == "NOT SHOWN" or certificate["lower_bound"] is None else 0


def publish_final(final: dict[str, Any], run: "Run") -> int:
    """Write, upload and print the final certificate, and return the exit code."""
    if sha256_of(run.dir / "policy.pt") != final["policy_sha256"]:
        refuse(f"{run.dir / 'policy.pt'} is missing, or is not the file that was certified: restore it from a copy.")
    write_json(run.dir / "certificate.json", final)
    run.tracker.publish(["policy.pt", "certificate.json"], prefixed("final", final | final_metrics(final)))
    code = report(final)
    say(f"The policy (policy.pt) and its certificate (certificate.json) are in {run.dir}")
    return code


# -------------------------------------------------------------------------------------------------- checks and settings


class RunError(Exception):
    """A failure whose message says it all: exit code 1, no traceback."""


class Exit(SystemExit):
    """An exit of ours, as against one that the environment asked for."""

    def __init__(self, code: int, message: str = "") -> None:
        super().__init__(code)
        self.message = message
        if message:
            print(f"error: {message}", file=sys.stderr)


def refuse(message: str) -> NoReturn:
    """Bad input: name the cause and the cure, and leave with exit code 2."""
    raise Exit(2, message)


@contextlib.contextmanager
def explained_failures() -> Iterator[None]:
    """Exit code 1 and a plain message, for what would end in a traceback that helps nobody, or pass for success."""
    try:
        yield
    except RunError as error:
        raise Exit(1, f"{error}.") from None
    except SystemExit as error:
        if isinstance(error, Exit) or isinstance(error.code, str):
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise Exit(1, f"line {place.lineno} of {place.filename} called exit() before the work was done.") from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        cure = "lower --buffer-size, --batch-size, --hidden-size or the number of workers or episodes"
        raise Exit(1, f"out of memory: {cure}. {' '.join(getattr(error, '__notes__', ()))}") from None


class PolicyError(Exit, ValueError):
    """A policy can't be loaded. Both `except Exception` and `except SystemExit` catch this."""

    def __str__(self) -> str:
        return self.message


@contextlib.contextmanager
def as_policy_error() -> Iterator[None]:
    try:
        yield
    except Exit as refusal:
        error = PolicyError(2)
        error.message = refusal.message
        raise error from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def say(text: str) -> None:
    try:
        tqdm.write(text)
        sys.stdout.flush()
    except BrokenPipeError:  # `head` has seen enough, or Ctrl-C ended a `tee`; the run and its exit code still count
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def require(args: Args, names: str, holds: Callable[[float], bool], wanted: str) -> None:
    for name in names.split():
        value = getattr(args, name)
        if value is not None and not (math.isfinite(value) and holds(value)):
            refuse(f"{flag(name)} must be {wanted}, not {value}.")


def require_memory(size: float, what: str, cure: str) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError):  # Slurm and containers set a lower limit on a control group
        group = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        limits = [path.read_text() for part in [group, *group.parents] if (path := part / "memory.max").exists()]
        memory = min([memory, *(int(limit) for limit in limits if limit.strip().isdigit())])
    if size > memory:
        refuse(f"{what} needs {size / 1e9:,.1f} GB, and this process may have {memory / 1e9:,.1f} GB: {cure}.")


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_sac(args: Args) -> None:
    counts = "hidden_size batch_size update_frequency policy_frequency policy_updates target_network_frequency"
    require(args, counts, lambda x: x >= 1, "at least 1")
    require(args, "n_step", lambda x: 1 <= x <= 1_000, "from 1 to 1,000")
    require(args, "buffer_size", lambda x: x >= max(args.batch_size, 2), "at least --batch-size, and at least 2")
    require(args, "learning_starts alpha target_entropy_scale", lambda x: x >= 0, "0 or more")
    require(args, "policy_lr q_lr", lambda x: x > 0, "above 0")
    require(args, "gamma alpha_decay", lambda x: 0 <= x <= 1, "from 0 to 1")
    require(args, "tau", lambda x: 0 < x <= 1, "above 0 and at most 1")
    require(args, "alpha", lambda x: x > 0 or not args.autotune, "above 0 unless --no-autotune is given")
    require_memory(64 * args.batch_size * args.hidden_size, "An update", "lower --batch-size or --hidden-size")


def check_pac_bayes(args: Args) -> None:
    require(args, "pb_trajectories pb_horizon cert_episodes", lambda x: x >= 1, "at least 1")
    require(args, "pb_update_freq pb_workers pb_beta", lambda x: x >= 0, "0 or more")
    require(args, "pb_lambda pb_lambda_decay pb_explore", lambda x: 0 <= x <= 1, "from 0 to 1")
    require(args, "pb_init_std", lambda x: x > 0, "above 0")
    require(args, "delta", lambda x: 0 < x < 0.5, "between 0 and 0.5 (0.05 gives 95% confidence)")
    require(args, "reward_min return_min clip_below threshold", math.isfinite, "a finite number")
    if args.stop_when_certified and args.threshold is None:
        refuse("--stop-when-certified needs a --threshold to reach.")
    if args.clip_below is not None:
        require(args, "threshold", lambda x: x > (args.clip_below or 0), "above --clip-below, which any policy reaches")
        if (args.reward_min, args.return_min) != (None, None):
            refuse("--clip-below takes the place of a floor: give it, or --return-min and --reward-min, and not both.")
    steps = args.pb_trajectories * min(args.pb_horizon, args.max_episode_steps)
    require_memory(32 * steps, "A cycle", "lower --pb-trajectories or --pb-horizon")
    require_memory(64 * args.cert_episodes, "The final certificate", "lower --cert-episodes")


def unread_masks(info: dict[str, Any]) -> list[str]:
    found = [key for key in info if re.search("(valid|legal|avail|allow).*(action|move)|action.*mask", str(key))]
    return [] if info.keys() & {"action_mask", "admissible_actions"} else found


def check_spaces(env: gym.Env) -> None:
    describe_space(env.observation_space)
    space = env.action_space
    if not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.Box):
        refuse(f"the actions {space} are not supported: wrap them to be a Discrete, a MultiDiscrete or a Box.")
    if isinstance(space, gym.spaces.Box) and not (space.is_bounded() and space.dtype.kind == "f"):
        cure = "gymnasium.wrappers.TransformAction can offer such a Box, and round its actions"
        refuse(f"the actions {space} must be floats with finite bounds: {cure}.")
    (obs, info), cure = env.reset(seed=0), "Correct its observation_space, or what it returns."
    if unread := unread_masks(info):
        advice = 'have a wrapper copy it to "admissible_actions" (a list of actions) or "action_mask" (a flag for each)'
        print(f"warning: info[{unread[0]!r}] is not read. If it limits the actions, {advice}.", file=sys.stderr)
    space = env.observation_space
    if not isinstance(space, gym.spaces.Discrete):
        try:
            declared, given = gym.spaces.flatdim(space), flatten(space, obs).size
        except (IndexError, KeyError, TypeError, ValueError) as error:
            refuse(f"the environment's observation does not fit {space} ({type(error).__name__}: {error}). {cure}")
        if declared != given:
            refuse(f"the environment's observation has {declared:,} features declared, and {given:,} given. {cure}")


def refuse_multi_discrete(args: Args, env: gym.Env) -> None:
    if isinstance(env.action_space, gym.spaces.MultiDiscrete):
        refuse(f"{args.env_id} has MultiDiscrete actions, which are not supported here: use ppo_baseline.py.")


def has_large_features(args: Args, env: gym.Env) -> bool:
    """Whether a feature averages over 1,000 in a trial. Without --norm-obs, it would drown out the others."""
    policy, sizes = frozen(make_agent(args, env, torch.device("cpu")).policy), []

    def watched(obs: Any, info: dict[str, Any]) -> Any:
        sizes.append(abs(flatten(env.observation_space, obs)))
        return policy(obs, info)

    with watching_for_hangs():
        play(env, watched, episode_seed(env, args.seed, "trial", 0), 100)
    return bool(np.mean(sizes, axis=0, dtype=float).max() > 1_000)


def check_first_mask(policy: DiscretePolicy, env: gym.Env) -> None:
    try:
        policy.allowed(env.reset(seed=0)[1] if policy.action_mask else {})
    except RunError as error:
        refuse(f"{error}. Correct the environment, or give --no-action-mask.")


def check_video(env: gym.Env) -> None:
    try:
        importlib.import_module("moviepy")
        if not isinstance(env.render(), np.ndarray):
            raise ValueError('the environment draws no image; it needs render_mode="rgb_array"')
    except Exception as error:
        cure = "Videos need `pip install moviepy pygame-ce`, and MuJoCo without a screen `apt install libosmesa6`."
        refuse(f"--capture-video can't record: {error}\n{cure}")


def check_run_dir(folder: Path) -> None:
    files = [folder / name for name in ("checkpoint.pt", "config.json", "policy.pt", "certificate.json", *Run.LOGS)]
    if any(path.is_file() and path.stat().st_size for path in files):
        refuse(f"{folder} already holds a run: go on with it by --resume, or choose another --run-dir.")


def settings_of(args: Args) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(args).items() if name != "typed"}


# What the first release behaved by, for settings that its checkpoints and policies lack.
RELEASED: dict[str, Any] = dict(
    default_limit=False, clip_below=None, norm_obs=False, shrink_rewards=False, eval_frequency=0, eval_episodes=10,
    final_policy="last", stop_when_certified=False, n_step=1, layer_norm=False, norm_rewards=False, onednn=False,
    pb_explore=0.0, assume_independent=False, one_scenario=False,
)  # fmt: skip


FREE = "total_timesteps total_episodes pb_workers threads cuda track wandb_project_name wandb_entity".split()


def stored_settings(stored: dict[str, Any]) -> dict[str, Any]:
    known = settings_of(Args())
    if unknown := stored.keys() - known:
        refuse(f"this run has the setting {flag(min(unknown))}, and {SCRIPT} does not: use the script that started it.")
    return {name: value for name, value in RELEASED.items() if name in known} | stored


def resumed(args: Args) -> Args:
    """The settings of the run in `args.resume`, with the few changes that are allowed."""
    folder = Path(str(args.resume))
    content = read_torch(folder / "checkpoint.pt")
    if not isinstance(content.get("args"), dict) or "script" not in content:
        refuse(f"{args.resume}/checkpoint.pt is not a checkpoint of these scripts.")
    if content["script"] != ALGORITHM:
        refuse(f"{args.resume} is a run of {content['script']}.py: resume it with that script, or your copy of it.")
    if final := content["parts"].get("pac_bayes", {}).get("certificate"):
        found = {sha256_of(folder / name) for name in ("policy.pt", f"policy-{final['global_step']}.pt")} - {None}
        if found and final["policy_sha256"] not in found:
            refuse(f"{folder / 'policy.pt'} is not the file that was certified, as its hash differs: restore it.")
    saved = stored_settings(content["args"])
    saved.update(resume=args.resume, run_dir=args.resume)
    if saved["from_env_fn"] != args.from_env_fn:
        refuse(f"{args.resume} was started {'with' if saved['from_env_fn'] else 'without'} env_fn: resume it likewise.")
    defaults = settings_of(Args(env_kwargs={}))
    saved |= {name: min(saved[name], allowed_cores()) for name in ("threads", "pb_workers") if name in saved}
    for name, value in settings_of(args).items():
        settled_since = name == "preset" and (value, saved[name]) == ("auto", "fast")
        if (value != defaults[name] or name in args.typed) and value != saved.get(name) and not settled_since:
            if name not in FREE:
                cure = f"Only {', '.join(flag(name) for name in FREE if name in defaults)} may."
                refuse(f"{flag(name)} is {saved.get(name)} in this run, and can't change. {cure}")
            saved[name] = value
    return Args(**saved, typed=args.typed)


def as_plain(args: Args) -> Args:
    """The same settings as plain data, which is all that files hold."""
    plain: dict[str, Any] = {name: str(value) for name, value in vars(args).items() if isinstance(value, Path)}
    plain |= {name: value.item() for name, value in vars(args).items() if isinstance(value, np.generic)}
    try:
        text = args.env_kwargs if isinstance(args.env_kwargs, str) else json.dumps(args.env_kwargs)
        plain["env_kwargs"] = {**json.loads(text)}
        json.dumps(plain["env_kwargs"], allow_nan=False)
    except (TypeError, ValueError):
        refuse(f"""--env-kwargs must be a JSON object such as '{{"g": 9.8}}', not {args.env_kwargs}.""")
    return dataclasses.replace(args, **plain)


def needs_tests(args: Args) -> bool:
    return args.final_policy == "best" or getattr(args, "stop_when_certified", False)


def rows_for(args: Args, env: gym.Env) -> tuple[str, list[str]]:
    """The preset, and the rows of DEFAULTS that apply. `auto` is `fast` on the tasks that have a row for it."""
    kind, simulator, preset = kind_of(env), type(env.unwrapped), getattr(args, "preset", "")
    sepsis = "sepsis" if kind == "table" and simulator.__name__ == "ICUSepsisEnv" else ""
    task = simulator.__name__ if kind == "box" and simulator.__module__.startswith("gymnasium.") else ""
    if preset == "auto" and f"fast {task}" in DEFAULTS and not args.resume:
        preset = "fast"
    return preset, ["all", kind, sepsis, preset, *(f"{preset} {row}" for row in (kind, sepsis, task))]


def settled(args: Args, env: gym.Env, default_limit: bool) -> Args:
    """The settings with all that was left open filled in. From here on they are only read."""
    cores, spec, env_id = allowed_cores(), env.unwrapped.spec, args.env_id
    if args.from_env_fn and not args.resume and env_id == Args.env_id:
        env_id = spec.id if spec else type(env.unwrapped).__name__
    milliseconds = time.time_ns() // 10**6  # a sweep may start several runs of one seed within a second
    usual = {name: value.real for name, value in vars(args).items() if hasattr(value, "is_default")}
    defaults: dict[str, Any] = usual | dict(
        threads=min(max(cores // 2, 1), 4),
        pb_workers=min(cores, 8) if cores > 1 else 0,
        max_episode_steps=min(time_limits(env), default=None),
        shrink_rewards=True, norm_rewards=False, layer_norm=False,
        final_policy="last", eval_frequency=5_000,
    )  # fmt: skip
    preset, rows = rows_for(args, env)
    for row in rows:
        defaults |= DEFAULTS.get(row, {})
    if getattr(args, "alpha", None) is not None:
        defaults["alpha_decay"] = 1  # the user's alpha stays as given
    if preset == "paper" and getattr(args, "threshold", None) is not None and getattr(args, "action_mask", 0) is None:
        refuse("--preset paper ignores masks: for a verdict, give --action-mask or --no-action-mask.")
    if args.eval_frequency == 0:
        defaults["final_policy"] = "last"
    if getattr(args, "stop_when_certified", False):
        defaults["eval_frequency"] = 5_000
    elif (args.final_policy or defaults["final_policy"]) == "last":
        defaults["eval_frequency"] = 0
    run_dir = args.run_dir or "runs/" + file_name(f"{env_id}__{args.exp_name}__{args.seed}__{milliseconds}")
    chosen = {name: value for name, value in defaults.items() if name in usual or getattr(args, name, 0) is None}
    chosen |= {"preset": preset} if preset else {}
    return dataclasses.replace(args, **chosen, env_id=env_id, run_dir=run_dir, default_limit=default_limit)


@explained_failures()
def set_up(args: Args, env_fn: EnvFn | None) -> tuple[Args, gym.Env, EnvFn, torch.device]:
    """Settle and check every setting, open the environment and seed everything. Writes nothing."""
    args = as_plain(dataclasses.replace(args, from_env_fn=env_fn is not None))
    if args.resume:
        args = resumed(args)
    elif args.run_dir:
        check_run_dir(Path(args.run_dir))
    counts = "threads total_timesteps total_episodes max_episode_steps checkpoint_frequency log_frequency eval_episodes"
    require(args, counts, lambda x: x >= 1, "at least 1")
    require(
        args, "eval_frequency", lambda x: x >= needs_tests(args), "0 or more, and above 0 for flags that need tests"
    )
    require(args, "seed", lambda x: 0 <= x < 2**32, "from 0 to 4294967295")

    if args.capture_video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "osmesa" if ctypes.util.find_library("OSMesa") else "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    try:
        with watching_for_hangs():
            env, make_env, default_limit = training_env(args, env_fn)
    except Exception as error:
        if env_fn:
            raise
        flags = "--env-id, --env-kwargs and --capture-video" if args.capture_video else "--env-id and --env-kwargs"
        cure = "Install that module, or check --env-id" if isinstance(error, ModuleNotFoundError) else f"Check {flags}"
        refuse(f"can't make {args.env_id}: {type(error).__name__}: {error}\n{cure}.")
    check_spaces(env)
    args = settled(args, env, default_limit)
    args.check(env)
    if args.norm_obs is None:
        torch.manual_seed(args.seed)
        args = dataclasses.replace(args, norm_obs=kind_of(env) != "table" and has_large_features(args, env))
    if args.capture_video:
        check_video(env)
    if args.total_timesteps <= getattr(args, "learning_starts", 0):
        say("warning: the run ends before --learning-starts, so nothing will be learned.")

    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = accelerator if accelerator and args.cuda and kind_of(env) != "table" else torch.device("cpu")
    return args, env, make_env, device


# --------------------------------------------------------------------------------------------------- run folder and W&B


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    """Replace a file whole or not at all, whether the process is killed or the disk fills up."""
    draft = path.with_name(path.name + ".tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_bytes(path, json.dumps({"format": FORMAT} | content, indent=2, allow_nan=False).encode() + b"\n")


def write_torch(path: Path, content: dict[str, Any]) -> None:
    torch.save({"format": FORMAT} | content, data := io.BytesIO())
    write_bytes(path, data.getbuffer())


def read_torch(path: Path) -> dict[str, Any]:
    if not path.is_file():
        refuse(f"{path} does not exist: name the folder of a run, with all of its files.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not compare the checksums
            if archive.testzip():
                raise ValueError
        content = torch.load(path, map_location="cpu", weights_only=True)  # never runs code from the file
        version = int(content["format"] if isinstance(content, dict) else "")
    except Exception:
        refuse(f"{path} is cut off, damaged or not written by these scripts: restore it from a copy.")
    if version > FORMAT:
        refuse(f"{path} has format {version}, and this script reads up to {FORMAT}: use a newer release.")
    return content


def sha256_of(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def append_line(path: Path, row: dict[str, Any]) -> None:
    line = json.dumps(row, allow_nan=False).encode() + b"\n"
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        if file.write(line) < len(line):
            file.truncate(size)
            raise OSError(f"no space left for {path}")


def prefixed(prefix: str, metrics: dict[str, Any]) -> dict[str, Any]:
    """A name that has a prefix of its own keeps that."""
    return {name if "/" in name else f"{prefix}/{name}": value for name, value in metrics.items()}


def as_number(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return torch.as_tensor(value).detach().float().mean().item()
    return value.item() if isinstance(value, np.generic) else value


def file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text)


@functools.cache
def version_of(package: str) -> str:
    return importlib.metadata.version(package)


def versions() -> dict[str, str]:
    found = {"python": sys.version.split()[0]}
    for name in "torch", "gymnasium", "mujoco", "icu-sepsis", "numpy", "scipy":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = version_of(name)
    return found


def state_of(part: Any) -> Any:
    if isinstance(part, np.random.Generator):
        return part.bit_generator.state
    return part if isinstance(part, Tensor | list | dict) else part.state_dict()


def restore(part: Any, state: Any) -> None:
    if isinstance(part, np.random.Generator):
        part.bit_generator.state = state
    elif isinstance(part, Tensor):
        part.detach().copy_(state.detach())
    elif isinstance(part, list):
        for item, saved in zip(part, state, strict=True):
            restore(item, saved)
    elif isinstance(part, dict):
        part.update(state)
    else:
        part.load_state_dict(state)


class Tracker:
    """Weights & Biases under --track. Once it has started, no failure of it stops training."""

    def __init__(self, args: Args, run_id: str) -> None:
        self.run: Any = None
        self.dir = Path(str(args.run_dir))
        self.videos = set(self.dir.glob("videos/*.mp4"))
        if not args.track:
            return
        try:
            self.wandb = importlib.import_module("wandb")
            self.run = self.wandb.init(
                project=args.wandb_project_name, entity=args.wandb_entity, name=self.dir.name,
                id=None if os.environ.get("WANDB_SWEEP_ID") else run_id, resume="allow",
                settings=self.wandb.Settings(init_timeout=30, finish_timeout=120),
            )  # fmt: skip
            self.run.config.update(settings_of(args), allow_val_change=True)
            self.run.define_metric("global_step")
            self.run.define_metric("*", step_metric="global_step")
        except Exception as error:
            cure = "Check the network and run `wandb login`, or set WANDB_MODE=offline, or leave out --track."
            refuse(f"Weights & Biases could not start: {str(error).partition(chr(10))[0]}\n{cure}")

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            print(f"warning: tracking has stopped ({error}); metrics.jsonl still gets every row.", file=sys.stderr)
            self.run = None

    def log(self, row: dict[str, Any], latest_step: int) -> None:
        if self.run:
            with self.guarded():
                self.run.log(row)  # with step=, W&B would drop a cycle's late row
                if row["global_step"] < latest_step:
                    self.run.summary["global_step"] = latest_step
                self.log_videos(latest_step)

    def log_videos(self, step: int) -> None:
        for path in sorted(set(self.dir.glob("videos/*.mp4")) - self.videos):
            self.videos.add(path)
            self.run.log({"global_step": step, "videos": self.wandb.Video(str(path), format="mp4")})

    def publish(self, files: list[str], summary: dict[str, Any]) -> None:
        if self.run:
            with self.guarded():
                artifact = self.wandb.Artifact(f"{file_name(self.dir.name)[:100]}-{self.run.id}", type="model")
                for name in files:
                    artifact.add_file(str(self.dir / name))
                self.run.log_artifact(artifact)
                self.run.summary.update(summary)

    def close(self, step: int, failed: bool) -> None:
        if self.run:
            with self.guarded():
                self.log_videos(step)
                self.run.finish(exit_code=int(failed))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only process that writes this folder. The lock has a file of its own: on SMB it would block our writes."""
    path = folder / ".lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    except OSError as error:
        refuse(f"can't write to {folder} ({error.strerror}): choose another --run-dir.")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # its last holder has just removed it
                raise BlockingIOError
        except (BlockingIOError, PermissionError, FileNotFoundError):
            refuse(f"another process is writing to {folder}: stop it, or choose another --run-dir.")
        except OSError as error:
            refuse(f"can't lock {folder} ({error.strerror}): choose another --run-dir.")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def catching_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        with watching_for_hangs():
            yield


class Speedometer:
    """The speed and the time left: a bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, step: int, progress: float, earlier: tuple[int, float]) -> None:
        self.first_step, self.started, self.earlier = step, time.time(), earlier
        self.shown, self.pace_from = self.started, (self.started, step, progress)
        self.bar = tqdm(total=1.0, bar_format="{percentage:3.0f}%|{bar}| {desc}", disable=None, leave=False)

    def timed(self, step: int) -> tuple[int, float]:
        """Steps and seconds so far, with those before a resume."""
        return self.earlier[0] + step - self.first_step, self.earlier[1] + time.time() - self.started

    def show(self, step: int, progress: float, recent_return: float, warming_up: bool) -> None:
        now, (then, first, start) = time.time(), self.pace_from
        if warming_up:  # that trains nothing, so its pace is no guide to the time left
            self.pace_from = now, step, progress
        if now - self.shown > (20 if self.bar.disable else 1) and progress > start:
            left = tqdm.format_interval((1 - progress) * (now - then) / (progress - start))
            recent = "" if math.isnan(recent_return) else f", recent return {recent_return:,.4g}"
            text = f"step {step:,}, {(step - first) / (now - then):,.0f} steps/s{recent}, {left} left"
            self.shown = now
            if self.bar.disable:
                say(f"{progress:4.0%} {text}")
            else:
                self.bar.n = progress
                self.bar.set_description_str(text)


# ---------------------------------------------------------------------------------------------------------- checkpoints


def outline(net: nn.Module) -> str:
    """A network's layers, and the names that its own `forward` methods use: enough to notice most edits."""
    own = [type(layer) for layer in net.modules() if not type(layer).__module__.startswith("torch.")]
    return repr(net) + repr([sorted(inspect.unwrap(kind.forward).__code__.co_names) for kind in own])


def write_checkpoint(run: "Run") -> None:
    run.check_finite()
    logs = [run.dir / name for name in run.LOGS if (run.dir / name).exists()]
    for path in logs:  # a checkpoint must not be ahead of its rows after a power cut
        with path.open("rb") as file:
            os.fsync(file.fileno())
    losses = {name: torch.as_tensor(value).detach() for name, value in run.agent.losses.items()}
    content: dict[str, Any] = dict(
        script=ALGORITHM,
        file=SCRIPT,
        wrappers=run.wrappers,
        args=settings_of(run.args),
        run={name: getattr(run, name) for name in run.SAVED},
        parts={name: state_of(part) for name, part in run.parts.items()} | {"losses": losses},
        outlines={name: outline(part) for name, part in run.parts.items() if isinstance(part, nn.Module)},
        torch_rng=torch.get_rng_state(),
        log_sizes={path.name: path.stat().st_size for path in logs},
        replay=run.buffer.save(run.dir / "replay") if run.buffer else [],
    )
    write_torch(run.dir / "checkpoint.pt", content)
    needed = {f"{start}-{end}.pt" for start, end in content["replay"]}
    for path in run.dir.glob("replay/[0-9]*-[0-9]*.pt*"):
        if path.name not in needed:
            path.unlink()


def read_checkpoint(run: "Run") -> dict[str, int]:
    """Take up the checkpoint. Returns the sizes that the logs had then."""
    content = read_torch(run.dir / "checkpoint.pt")
    if own_wrappers(content["wrappers"]) != own_wrappers(run.wrappers):
        refuse(f"this run's environment had the wrappers {content['wrappers']}, and they can't change.")
    vars(run).update({name: value for name, value in content["run"].items() if name in run.SAVED})
    edited = [
        name for name, was in content.get("outlines", {}).items() if outline(run.parts.get(name, nn.Module())) != was
    ]
    try:
        for name, part in run.parts.items():
            restore(part, content["parts"][name])
        name = "replay buffer"
        if run.buffer:
            run.buffer.load(run.dir / "replay", content["replay"])
    except (KeyError, RuntimeError, ValueError):
        cause = f"the networks or the environment were edited since {content.get('file', ALGORITHM)} saved it"
        refuse(f"the checkpoint in {run.dir} does not fit the {name} of {SCRIPT}: {cause}.")
    if edited:
        say(f"warning: {SCRIPT}'s networks ({', '.join(edited)}) were edited since, and go on from the saved weights.")
    torch.manual_seed(seed_for(run.args.seed, "resume", run.step))  # an accelerator's stream starts anew
    torch.set_rng_state(content["torch_rng"])
    done, new, old = dict(total_timesteps=run.step, total_episodes=run.episodes), vars(run.args), content["args"]
    for name, count in done.items() if any(new[name] != old[name] for name in done) else ():
        if new[name] and (count > new[name] or count == new[name] == old[name]):
            refuse(f"the run has reached {count:,} for {flag(name)}, and can't be made shorter: give more.")
    return content["log_sizes"]


# ----------------------------------------------------------------------------------------------------- the saved policy


def first_observations(env: gym.Env, seed: int) -> list[Any]:
    """A few observations to save with the policy. Through flatten and back, they are copies in the space's types."""
    space = env.observation_space
    with keeping_random_state():
        starts = (env.reset(seed=episode_seed(env, seed, "probe", i))[0] for i in range(8))
        return [gym.spaces.unflatten(space, np.array(gym.spaces.flatten(space, obs))) for obs in starts]


def policy_content(run: "Run", policy: Any, env: gym.Env) -> dict[str, Any]:
    """All of a policy.pt. It calls nothing of the environment, which may have failed by now."""
    args, policy, space = run.args, frozen(policy), env.observation_space
    by_method = policy.action_mask and any(isinstance(layer, MaskInInfo) for layer in wrappers(env))
    seen = [policy.observe(obs, {}) for obs in run.probes]
    content = dict(
        kind="deterministic", script=SCRIPT, global_step=run.step,
        lowest_return=run.worst_episode[0] if run.worst_episode[1] else None,
        layers=[type(layer).__name__ for layer in list(policy.net.children()) or [policy.net]],
        scaling=policy.scaling, action_mask=policy.action_mask,
        mask_source="method" if by_method else policy.mask_source,
        observation_space=describe_space(space), action_space=describe_space(env.action_space),
        env_id=args.env_id, env_kwargs=args.env_kwargs, max_episode_steps=args.max_episode_steps,
        default_limit=args.default_limit, wrappers=wrapper_names(env), from_env_fn=args.from_env_fn,
        settings={name: value for name, value in settings_of(args).items() if name not in [*FREE, "run_dir", "resume"]},
        probes=dict(
            observations=space.to_jsonable(run.probes),
            outputs=[policy.outputs(features).tolist() for features, _ in seen],
            actions=[np.asarray(policy.decide(*each)).tolist() for each in seen],
        ),
    )  # fmt: skip
    content = json.loads(json.dumps(content, default=np.ndarray.tolist))  # plain data, and the same bytes each time
    return content | {"weights": {name: weight.clone() for name, weight in policy.net.state_dict().items()}}


def write_policy(folder: Path, content: dict[str, Any], resumed_at: int) -> None:
    """Write policy.pt. An earlier one stays if it has these very weights, and is otherwise set aside."""
    if (path := folder / "policy.pt").exists():
        earlier: dict[str, Any] = {}
        with contextlib.suppress(SystemExit), contextlib.redirect_stderr(io.StringIO()):
            earlier = read_torch(path)
        old, new = earlier.get("weights", {}), content["weights"]
        if old.keys() == new.keys() and all(torch.equal(old[name], new[name]) for name in new):
            return
        set_aside(folder, earlier.get("global_step", resumed_at))
    write_torch(path, content)


def set_aside(folder: Path, step: int) -> None:
    """Put the step into the names of policy.pt and of the certificates about it, so that none lies beside another."""
    sha, paths = str(sha256_of(folder / "policy.pt")), []
    for path in sorted(folder.glob("*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if json.loads(path.read_bytes())["policy_sha256"] == sha and not path.stem.endswith(f"-{step}"):
                paths.append(path)
    for path in [*paths, folder / "policy.pt"]:
        kept = path.with_stem(f"{path.stem}-{step}")
        kept = path.rename(kept.with_stem(f"{path.stem}-{sha[:8]}-{step}") if kept.exists() else kept)
        say(f"note: the earlier {path.name} is now {kept.name}.")


def load_policy(path: str | Path) -> Callable[[Any, dict[str, Any]], Any]:
    """`policy(obs, info) -> action` from a run folder or a policy.pt, built with this file's own networks."""
    path = Path(path, "policy.pt") if Path(path).is_dir() else Path(path)
    with as_policy_error(), keeping_random_state():
        saved = read_torch(path)
        try:
            spaces: Any = gym.Env()
            spaces.observation_space = build_space(saved["observation_space"])
            spaces.action_space = build_space(saved["action_space"])
            observations = spaces.observation_space.from_jsonable(saved["probes"]["observations"])
            spaces.reset = lambda seed: (observations[0], {})
            width = next(len(weight) for weight in saved["weights"].values() if weight.ndim == 2)
            shown = dict(hidden_size=width, norm_obs="Normalize" in saved["layers"], action_mask=saved["action_mask"])
            settings = saved.get("settings") or {name: value for name, value in shown.items() if hasattr(Args, name)}
            args = settled(Args(**stored_settings(settings)), spaces, False)
            policy = frozen(make_agent(args, spaces, torch.device("cpu")).policy)
            policy.net.load_state_dict(saved["weights"])
            policy.mask_source, expected = saved.get("mask_source", "info"), np.array(saved["probes"]["outputs"])
            outputs = [policy.outputs(policy.observe(obs, {})[0]) for obs in observations]
            if not np.allclose(outputs, expected, rtol=1e-4, atol=1e-4 * abs(expected).max()):  # CPUs round apart
                raise ValueError("its outputs differ from those saved with it")
        except Exception as error:
            fault = " ".join(str(error).split())[:300]
            refuse(f"{path} does not fit the networks of {SCRIPT} ({fault}): load it with the script that saved it.")
    return policy


class Tests(TypedDict):
    """What --eval-frequency adds to a checkpoint."""

    step: int  # of the last test
    returns: list[float]
    best_step: int
    best_return: float
    best_weights: dict[str, Tensor]


def evaluate(run: "Run") -> None:
    """Test the deterministic policy, on seeds that nothing else uses, and keep it if it is the best so far."""
    args, tests, policy, env = run.args, run.tests, frozen(run.agent.policy), SeedsEverything(run.test_env)
    seeds = [episode_seed(env, args.seed, "eval", run.step, i) for i in range(args.eval_episodes)]
    with keeping_random_state():
        tests["step"], tests["returns"] = (
            run.step,
            [sum(play(env, policy, seed, args.max_episode_steps)) for seed in seeds],
        )
    run.worst_episode = min(run.worst_episode, (min(tests["returns"]), run.step))
    run.log({"eval/mean_return": (mean := float(np.mean(tests["returns"])))})
    if mean >= tests["best_return"]:
        tests["best_step"], tests["best_return"], tests["best_weights"] = run.step, mean, policy.net.state_dict()
        write_torch(run.dir / "best_policy.pt", policy_content(run, policy, run.plain_env))


# -------------------------------------------------------------------------------------------------------------- the run


class Run:
    """Where training stands, and its rows of metrics. It ties together the run folder's pieces above."""

    LOGS = ("metrics.jsonl", "certificates.jsonl")
    SAVED = ("step", "episodes", "lengths", "window", "extras", "last_row", "recent_return", "worst_episode",
             "reward_unit", "timed", "id")  # fmt: skip

    def __init__(self, args: Args, env: gym.Env, agent: Any, buffer: Any = None, **parts: Any) -> None:
        self.args, self.env, self.agent, self.buffer = args, env, agent, buffer
        self.dir, self.parts = Path(str(args.run_dir)), agent.parts() | parts | {"losses": agent.losses}
        self.plain_env, self.test_env, self.wrappers = env, env, wrapper_names(env)  # without the video recorder
        self.tests = Tests(step=0, returns=[], best_step=0, best_return=-math.inf, best_weights={})
        self.parts |= {"tests": self.tests} if args.eval_frequency else {}
        self.between_episodes: Callable[[Run], None] = lambda run: None  # it may set `stopped`, to end training early
        self.step = self.episodes = self.last_row = self.saved_step = self.signal = 0
        self.lengths = (args.total_timesteps, args.total_episodes)  # of the schedules, however long the run is made
        self.window: list[tuple[float, int]] = []  # returns and lengths that are in no row yet
        self.extras: dict[str, list[float]] = {}  # and those episodes' costs and successes
        self.timed = (0, 0.0)  # the steps and seconds behind charts/SPS, at the last row
        self.worst_episode = (math.inf, 0)  # its return, and the step at which it ended
        self.reward_unit, self.signalled = 1.0, 0.0  # see --shrink-rewards, and `on_signal`
        self.in_episode, self.stopped, self.recent_return, self.id = False, False, math.nan, uuid.uuid4().hex[:12]

    def __enter__(self) -> Self:
        with explained_failures(), contextlib.ExitStack() as stack:
            self.probes, log_sizes = first_observations(self.env, self.args.seed), {}
            if self.args.resume:
                self.lock(stack)
                log_sizes = self.load()
            self.tracker = Tracker(self.args, self.id)
            self.id = str(self.tracker.run.id) if self.tracker.run else self.id  # a sweep's agent chooses its own
            stack.push(lambda kind, error, trace: self.tracker.close(self.step, failed=kind is not None))
            stack.callback(lambda: self.env.close())
            if not self.args.resume:
                self.lock(stack)
                check_run_dir(self.dir)  # another process may have been quicker
            for name in self.LOGS:  # rows written after the checkpoint will be written again
                if (path := self.dir / name).exists():
                    os.truncate(path, min(path.stat().st_size, log_sizes.get(name, 0)))
            stack.enter_context(catching_signals(self.on_signal))
            try:
                (self.dir / self.LOGS[0]).touch()
                self.checkpoint()
                write_json(
                    self.dir / "config.json", settings_of(self.args) | {"script": SCRIPT, "versions": versions()}
                )
            except OSError as error:
                raise SystemExit(f"error: can't write to {self.dir}: {error}.") from None
            if self.args.capture_video:
                folder, prefix = str(self.dir / "videos"), f"from-step-{self.step}"
                self.env = gym.wrappers.RecordVideo(self.env, folder, name_prefix=prefix)
            preset = f" with --preset {name}" if (name := getattr(self.args, "preset", "auto")) != "auto" else ""
            say(f"{SCRIPT} on {self.args.env_id}{preset}, from step {self.step:,}, in {self.dir}")
            self.meter = Speedometer(self.step, self.progress(), self.timed)
            stack.enter_context(self.meter.bar)
            self.cleanup = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        with explained_failures():
            self.cleanup.__exit__(kind, error, trace)
            advice = f"The last good checkpoint, of step {self.saved_step:,}, stays in {self.dir}."
            if isinstance(error, RunError | OSError):
                raise Exit(1, f"at step {self.step:,}, {error}.\n{advice}") from None
            if error:
                error.add_note(f"The run failed at step {self.step:,}. {advice}")
                raise error

    def progress(self, lengths: tuple[int, int | None] | None = None) -> float:
        steps, episodes = lengths or (self.args.total_timesteps, self.args.total_episodes)
        return min(1.0, max(self.step / steps, self.episodes / episodes if episodes else 0))

    def schedule(self) -> float:
        return self.progress(self.lengths)

    def log(self, metrics: dict[str, Any], step: int | None = None) -> None:
        """Write a row. A value is a number, or a tensor whose mean is wanted."""
        row = {"global_step": self.step if step is None else step} | {name: as_number(x) for name, x in metrics.items()}
        if broken := [name for name, value in row.items() if value is not None and not math.isfinite(value)]:
            raise RunError(f"training has diverged: {broken[0]} is {row[broken[0]]}")
        append_line(self.dir / self.LOGS[0], row)
        self.tracker.log(row, self.step)

    def log_losses(self, losses: dict[str, Any]) -> None:
        steps, seconds = self.timed = self.meter.timed(self.step)
        self.log({"charts/SPS": round(steps / seconds)} | prefixed("losses", losses))
        self.meter.show(self.step, self.progress(), self.recent_return, warming_up=not losses)

    def take_in(self, reward: Any, info: dict[str, Any], extras: dict[str, float]) -> float:
        """A step's reward as a number. The episode's `extras` get the sum of its costs, and its last is_success."""
        reward = finite_reward(reward)
        if abs(reward) > max(1_000, 10 * self.reward_unit) and self.args.shrink_rewards:
            self.reward_unit = 10.0 ** math.floor(math.log10(abs(reward)))
        extras.pop("is_success", None)
        for name in "cost", "is_success":
            if name in info and isinstance(info[name], int | float | np.number | np.bool) and np.isfinite(info[name]):
                extras[name] = extras.get(name, 0) + float(info[name])
        return reward

    def end_episode(self, episode_return: float, length: int, extras: dict[str, float] | None = None) -> None:
        self.episodes += 1
        for name, value in (({"cost": 0.0} if "cost" in self.extras else {}) | (extras or {})).items():
            self.extras.setdefault(name, []).append(value)
        self.window.append((episode_return, length))
        self.worst_episode = min(self.worst_episode, (episode_return, self.step))
        if self.step - self.last_row >= self.args.log_frequency:
            self.log_episodes()

    def log_episodes(self) -> None:
        self.recent_return, length = np.mean(self.window, axis=0).tolist()
        charts = dict(episodic_return=self.recent_return, episodic_length=length, episodes=self.episodes)
        self.log(prefixed("charts", charts | {name: np.mean(seen) for name, seen in self.extras.items() if seen}))
        self.window, self.extras, self.last_row = [], {name: [] for name in self.extras}, self.step

    def end_training(self) -> None:
        self.meter.bar.close()
        if self.window:
            self.log_episodes()
        if self.args.eval_frequency and self.tests["step"] != self.step:
            evaluate(self)
        self.checkpoint()

    def on_signal(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGTERM and time.monotonic() < self.signalled + 5:
            return  # one request that came by two ways, from Slurm and from the job's script
        if self.signal:
            os._exit(128 + number)
        self.signal, self.signalled = number, time.monotonic()
        with contextlib.suppress(OSError):
            os.write(2, b"\nStopping at the next checkpoint; a second signal leaves at once.\n")

    def pause(self) -> None:
        """Between episodes, where a run can be taken up again exactly."""
        if (every := self.args.eval_frequency) and self.step // every > self.tests["step"] // every:
            evaluate(self)
        self.between_episodes(self)
        if self.signal:
            self.leave()
        if self.step // self.args.checkpoint_frequency > self.saved_step // self.args.checkpoint_frequency:
            self.checkpoint()

    def leave(self) -> NoReturn:
        self.checkpoint()
        say(f"Stopped at step {self.step:,}. To go on: {resume_command(self.args)}")
        raise Exit(128 + self.signal)

    def check_finite(self) -> None:
        nets = [part for part in self.parts.values() if isinstance(part, nn.Module)]
        values = [*self.agent.losses.values(), *(weight for net in nets for weight in net.parameters())]
        if not all(torch.as_tensor(value).isfinite().all() for value in values):
            raise RunError("training has diverged: a loss or a weight is NaN or infinite")

    def say(self, text: str) -> None:
        say(text)

    def lock(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(locked(self.dir))

    def checkpoint(self) -> None:
        write_checkpoint(self)
        self.saved_step = self.step

    def load(self) -> dict[str, int]:
        return read_checkpoint(self)

    def save_policy(self, env: gym.Env) -> None:
        policy, best = frozen(self.agent.policy), self.args.final_policy == "best" and self.progress() == 1
        if best:
            policy.net.load_state_dict(self.tests["best_weights"])
            say(f"the best policy is that of step {self.tests['best_step']:,}")
        write_policy(self.dir, policy_content(self, policy, env), self.meter.first_step)


def resume_command(args: Args) -> str:
    if not args.typed:
        return f"main(Args(resume={args.run_dir!r}){', env_fn' if args.from_env_fn else ''})"
    program = [sys.argv[0]] if Path(sys.argv[0]).suffix != ".py" else ["python", sys.argv[0]]
    return shlex.join([*program, "--resume", str(args.run_dir)])


def in_our_words(words: list[str]) -> list[str]:
    """A command line as CleanRL or a W&B sweep writes it: with --flag=True, --save-model or --num-envs 1."""
    fields = {field.name: field.type for field in dataclasses.fields(Args)} | {"save_model": bool}
    ours, rest = [], list(words)
    while rest:
        word = rest.pop(0)
        name, equals, value = word.removeprefix("--").partition("=")
        name = name.replace("-", "_") if word.startswith("--") else ""
        if fields.get(name) in (bool, Auto[bool]):
            value = rest.pop(0) if not equals and rest and rest[0].lower() in ("true", "false") else value
            word = {"true": flag(name), "false": flag(f"no_{name}")}.get(value.lower(), word)
        if name == "num_envs" and name not in fields:
            if (value if equals else rest and rest.pop(0)) != "1":
                refuse(f"{SCRIPT} plays one environment: leave out --num-envs, or use ppo_baseline.py.")
        elif name.removeprefix("no_") != "save_model":  # the policy is always saved
            ours.append(word)
    return ours


def cli() -> NoReturn:
    words = in_our_words(sys.argv[1:])
    args = tyro.cli(Args, args=words)
    names = (word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--"))
    args.typed = ("cli", *(name.removeprefix("no_") for name in names))
    try:
        with explained_failures():
            code = main(args)
    except KeyboardInterrupt:  # before training began
        code = 130
    sys.exit(code)


if __name__ == "__main__":
    cli()
