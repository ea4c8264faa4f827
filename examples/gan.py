"""A generative adversarial network for digits, scored by how near its samples come to held-out pictures."""

import jax
import optax
import research_data

import jaxnet as jn

options = research_data.options(__doc__)
x, x_test, _, _ = research_data.digits(options.seed)
NOISE = 16
generator = jn.Sequential(jn.blocks.mlp([128, 128, 64]), jn.Sigmoid())
critic = jn.blocks.mlp([128, 128, 1], activation=jn.LeakyReLU(0.2))
adam = optax.adam(1e-3, b1=0.5)


def descend(loss, model, moments):
    value, grads = jax.value_and_grad(loss)(model)
    updates, moments = adam.update(grads, moments)
    return (optax.apply_updates(model, updates), moments), value


class Adversarial(jn.Step):
    def init(self, key, batch):
        first, second = jax.random.split(key)
        maker = jn.Model(generator, *generator.init(first, batch.x[:, :NOISE]))
        judge = jn.Model(critic, *critic.init(second, batch.x))
        return (maker, adam.init(maker)), (judge, adam.init(judge))

    def update(self, state, batch, key):
        making, judging = state
        noise = jax.random.normal(key, (len(batch.x), NOISE))
        fake = making[0](noise)
        judging, critic_loss = descend(
            lambda judge: (jax.nn.softplus(-judge(batch.x)) + jax.nn.softplus(judge(fake))).mean(), *judging
        )
        making, generator_loss = descend(
            lambda maker: jax.nn.softplus(-judging[0](maker(noise))).mean(), *making
        )
        return (making, judging), {"critic_loss": critic_loss, "generator_loss": generator_loss}

    def model(self, state):
        return state[0][0]


model = jn.fit(Adversarial(), x, epochs=250 if options.quick else 600, batch_size=64, seed=options.seed).model

samples = model(jax.random.normal(jax.random.key(options.seed), (1000, NOISE)))
score, baseline = research_data.compare_samples(samples, x, x_test, options.seed)
