"""Balance gymnasium's CartPole by policy gradient, in a loop of pure functions without `fit`."""

import argparse

import gymnasium
import jax
import numpy as np
import optax

import jaxnet as jn

GAMES, STEPS, DISCOUNT = 32, 500, 0.99
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()

games, rng = gymnasium.make_vec("CartPole-v1", GAMES), np.random.default_rng(0)
net, optimizer = jn.blocks.mlp([32, 2], activation=jn.Tanh()), optax.adam(0.02)
params, state = net.init(jax.random.key(0), games.observation_space.sample())
policy = jax.jit(lambda params, seen: net.apply(params, state, seen)[0])


def play(logits, seed):
    """One game in each environment: what was seen and done at each step, and whether it was still on."""
    seen, alive = np.zeros((STEPS, GAMES, 4), np.float32), np.zeros((STEPS, GAMES), bool)
    done, (now, _), on = np.zeros((STEPS, GAMES), int), games.reset(seed=seed), np.ones(GAMES, bool)
    for step in range(STEPS):
        seen[step], alive[step] = now, on
        done[step] = np.argmax(np.asarray(logits(now)) + rng.gumbel(size=(GAMES, 2)), axis=1)
        now, _, fell, *_ = games.step(done[step])
        if not (on := on & ~fell).any():
            break
    return seen, done, alive


@jax.jit
def improve(params, moments, seen, done, advantage):
    """Make each action likelier in proportion to how much better than usual its game went on."""

    def loss(params):
        return (advantage * jn.losses.cross_entropy(policy(params, seen), done)).mean()

    updates, moments = optimizer.update(jax.grad(loss)(params), moments)
    return optax.apply_updates(params, updates), moments


moments = optimizer.init(params)
for seed in range(20 if options.quick else 120):
    seen, done, alive = play(lambda now, params=params: policy(params, now), seed)
    returns = 1 - DISCOUNT ** alive[::-1].cumsum(axis=0)[::-1]
    advantage = alive * (returns - returns.mean(axis=1, keepdims=True))
    params, moments = improve(params, moments, seen, done, advantage / (advantage.std() + 1e-8))

players = lambda now: policy(params, now), lambda now: np.zeros((GAMES, 2))
score, baseline = (play(player, seed=10_000)[2].sum(axis=0).mean() for player in players)
print(f"steps balanced in {GAMES} new games, of {STEPS}: {score:.0f}; at random {baseline:.0f}")
