"""Learned noise, epochs, likelihoods and penalties."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from flax import serialization
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats
from sklearn import datasets, linear_model

import ipmfilter
from ipmfilter import bernoulli, categorical, ekf, fit, ipm, kalman, poisson, posterior
from ipmfilter.experiments.networks import init_network, network
from tests import oracles
from tests.support import UNIT, assert_belief, belief, by_fit, by_update, every_way, regression

KEY = jax.random.key(0)


def test_each_output_learns_its_own_noise():
    x, y = regression(80, 3)
    targets = np.column_stack([y, 1000 * regression(80, 3, seed=1)[1]])
    result = fit(kalman(), lambda p, row: p @ row, jnp.zeros((2, 3)), x, targets)
    learned = posterior(result.state, result.params)
    guess = learned.predict(lambda p, row: p @ row, x[:4])
    for output in range(2):
        exact = sm.OLS(targets[:, output], x).fit()
        assert_allclose(learned.std()[output], exact.bse, rtol=1e-3)
        assert_allclose(guess.std[:, output], exact.get_prediction(x[:4]).se_obs, rtol=1e-3)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_a_given_prior_stays_absolute_while_noise_is_learned(unit):
    x, y = regression(60, 4, noise=3.0)
    theta, state = by_fit(kalman(prior_var=0.2 * unit**2), x, y * unit)
    noise_var = float(posterior(state, theta).noise_var)
    assert 6 < noise_var / unit**2 < 13
    assert_belief(
        belief(theta, state), oracles.batch_posterior(x, y * unit, noise_var, 0.2 * unit**2)
    )


def test_too_few_rows_leave_the_error_bars_infinite():
    with pytest.warns(RuntimeWarning, match="does not determine"):
        theta, state = by_fit(kalman(noise_var=1.0), [[2.0, 0]], [4.0])
    assert_allclose(posterior(state, theta).std(), [0.5, np.inf], rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e4])
def test_a_network_needs_no_tuning_at_any_scale_and_its_intervals_cover(scale):
    random = np.random.default_rng(0)
    x = random.normal(size=(2500, 3))
    y = scale * (np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.2 * random.normal(size=2500))
    result = fit(
        ekf(),
        network,
        init_network(KEY, 3, 24),
        x[:1500],
        y[:1500],
        batch_size=25,
        epochs=10,
        key=KEY,
    )
    guess = posterior(result.state, result.params).predict(network, x[1500:])
    assert np.sqrt(np.mean((guess.mean - y[1500:]) ** 2)) < 0.26 * scale
    assert 0.85 < np.mean(np.abs(guess.mean - y[1500:]) < 1.645 * guess.std) < 0.95


@pytest.mark.parametrize("offset", [0.0, 1e3, 1e5])
def test_an_offset_in_the_targets_does_not_poison_a_running_estimate(offset):
    random = np.random.default_rng(0)
    y = offset + np.cumsum(0.1 * random.normal(size=400)) + random.normal(size=400)
    result = fit(kalman(process_var=0.01), jnp.dot, 0.0, np.ones(400), y)
    assert 0.75 < posterior(result.state, result.params).noise_var < 1.3


def test_epochs_leave_exponential_weights_as_they_are():
    x, y = regression(100, 3)
    optimizer = kalman(**UNIT, forgetting=0.98)
    assert_belief(belief(*by_fit(optimizer, x, y, epochs=6)), belief(*by_fit(optimizer, x, y)))


@pytest.mark.parametrize("options", [UNIT, {}], ids=["given", "defaults"])
@pytest.mark.parametrize("wrap", [lambda o: o, optax.chain], ids=["bare", "chained"])
def test_epochs_count_each_row_once_even_after_resuming(options, wrap):
    x, y = regression(70, 3)
    optimizer, once = wrap(kalman(**options)), belief(*by_fit(kalman(**options), x, y))
    assert_belief(belief(*by_fit(optimizer, x, y, 8, epochs=4, key=KEY)), once)
    theta, state = by_fit(optimizer, x[:30], y[:30], 8, epochs=2)
    assert_belief(
        belief(*by_fit(optimizer, x[30:], y[30:], 8, start=theta, state=state, epochs=3)), once
    )


def test_next_epoch_does_the_same_in_a_loop_of_ones_own():
    x, y = regression(40, 3)
    optimizer, theta = kalman(**UNIT), jnp.zeros(3)
    state = optimizer.init(theta)
    for _ in range(3):
        state, theta = ipmfilter.next_epoch(state, theta)
        for rows in np.split(np.arange(40), 4):
            updates, state = optimizer.update(
                None, state, theta, batch=ipmfilter.Batch(jnp.dot, x[rows], y[rows])
            )
            theta += updates
    assert_belief(belief(theta, state), oracles.batch_posterior(x, y), 1e-3, 1e-4)


@pytest.mark.parametrize(
    "options",
    [UNIT, {}, {"prior_var": 0.1}, {"penalty": lambda p: 5 * p @ p}],
    ids=["given", "defaults", "prior", "penalty"],
)
def test_two_tasks_of_five_epochs_each_equal_the_batch_answer(options):
    x, y = regression(120, 4)
    x[:60, 3] = 0  # only the second task has this feature
    optimizer, theta = kalman(**options), jnp.zeros(4)
    state, restart = optimizer.init(theta), jax.jit(ipmfilter.next_epoch)

    @jax.jit
    def step(theta, state, x, y):
        updates, state = optimizer.update(None, state, theta, predict_fn=lambda p: x @ p, target=y)
        return theta + updates, state

    for task in np.split(np.arange(120), 2):
        since = state
        for _ in range(5):
            state, theta = restart(state, theta, since=since)
            for rows in np.split(task, 6):
                theta, state = step(theta, state, x[rows], y[rows])
    assert_belief(belief(theta, state), belief(*by_fit(optimizer, x, y)), 0.03)


def test_ten_passes_over_small_noisy_data_end_no_worse_than_one():
    x, y = map(stats.zscore, datasets.load_diabetes(return_X_y=True))
    errors = []
    for seed in range(20, 24):
        test, train = np.split(np.random.default_rng(seed).permutation(len(y)), [110])
        start = init_network(jax.random.key(seed), 10)
        path = fit(
            ekf(),
            network,
            start,
            x[train],
            y[train],
            batch_size=32,
            epochs=10,
            key=KEY,
            record_every=11,
        )
        errors.append(
            np.mean((jax.vmap(network, (0, None))(path.history, x[test]) - y[test]) ** 2, axis=1)
        )
    assert np.mean(errors, axis=0)[-1] <= np.mean(errors, axis=0)[0]


def test_a_loss_may_turn_negative():
    z = 3 + 0.02 * np.random.default_rng(1).normal(size=500)
    loss = jax.value_and_grad(
        lambda p: -jnp.mean(jax.scipy.stats.norm.logpdf(z, p[0], jnp.exp(p[1])))
    )
    optimizer = ekf()

    def step(carry, _):
        value, grads = loss(carry[0])
        updates, state = optimizer.update(grads, carry[1], carry[0], value=value)
        return (carry[0] + updates, state), None

    run = lambda start: jax.lax.scan(step, (start, optimizer.init(start)), length=2000)[0][0]
    for mean, log_std in jax.vmap(run)(jnp.array([[0.0, 0], [1, 1], [3, -3], [2.5, 0.5], [5, 2]])):
        assert_allclose([mean, np.exp(log_std)], [z.mean(), z.std()], atol=0.3 * z.std())


class Normal(ipmfilter.Likelihood):
    def __init__(self, variance):
        self.variance = variance

    def log_prob(self, output, target):
        return -((output - target) ** 2) / self.variance / 2

    def moments(self, output):
        return output, self.variance + 0 * output


def test_a_likelihood_keeps_its_settings_in_programs_and_checkpoints():
    x, y = regression(50, 2)
    run = lambda variance: by_fit(ekf(likelihood=Normal(variance)), x, y, epochs=2)
    for variance, (theta, state) in (0.01, run(0.01)), (9.0, run(9.0)), (2.0, jax.jit(run)(2.0)):
        state = serialization.from_bytes(
            pickle.loads(pickle.dumps(state)), serialization.to_bytes(state)
        )
        assert_belief(belief(theta, state), oracles.batch_posterior(x, y, variance, np.inf))
        guess = posterior(state, theta).predict(jnp.dot, x[:1])
        assert_allclose(guess.std**2 - guess.model_std**2, variance, rtol=1e-4)


@pytest.mark.parametrize("name", ["anes96", "fair", "randhie"])
def test_five_passes_match_statsmodels_glm(name):
    data = getattr(sm.datasets, name).load_pandas()
    x, y = (
        sm.add_constant(data.exog),
        {"anes96": data.data.get("vote"), "fair": data.endog > 0}.get(name, data.endog),
    )
    family, likelihood = (
        (sm.families.Poisson(), poisson())
        if name == "randhie"
        else (sm.families.Binomial(), bernoulli())
    )
    exact = sm.GLM(y, x, family=family).fit()
    got = belief(*by_fit(ekf(likelihood=likelihood), x, y, 16, epochs=5, key=KEY))
    assert_belief(got, (exact.params.to_numpy(), exact.cov_params().to_numpy()), 0.3, 0.05)


def test_ten_classes_in_one_pass_match_batch_logistic_regression():
    x, y = datasets.load_digits(return_X_y=True)
    test, train = np.split(np.random.default_rng(5).permutation(len(y)), [500])
    model = lambda p, row: row @ p[0] + p[1]
    result = fit(
        ekf(likelihood=categorical()),
        model,
        (jnp.zeros((64, 10)), jnp.zeros(10)),
        x[train],
        y[train],
        batch_size=8,
    )
    chances = posterior(result.state, result.params).predict(model, x[test]).mean
    batch = linear_model.LogisticRegression(max_iter=2000).fit(x[train] / 16, y[train])
    assert np.mean(chances.argmax(1) == y[test]) > batch.score(x[test] / 16, y[test]) - 0.02
    assert_allclose(chances.sum(1), 1, rtol=1e-5)


def test_the_categorical_step_is_the_natural_gradient():
    logits = np.array([0.3, -0.2, 0.5])
    chance = special.softmax(logits)
    cov = np.linalg.inv(np.eye(3) + np.diag(chance) - np.outer(chance, chance))
    optimizer = ekf(likelihood=categorical(), prior_var=1.0)
    got = belief(
        *by_update(optimizer, np.ones((1, 3)), [1], model=jnp.multiply, start=jnp.array(logits))
    )
    assert_belief(got, (logits + cov @ (np.eye(3)[1] - chance), cov), 1e-5, 1e-5)


def test_large_counts_do_not_overshoot():
    theta, _ = by_fit(
        ekf(likelihood=poisson(), prior_var=100.0), np.ones((20, 1)), np.full(20, 5000)
    )
    assert_allclose(theta, np.log(5000), atol=1e-3)


def test_predictions_carry_the_doubt_about_the_parameters():
    for likelihood, link in (bernoulli(), special.expit), (poisson(), np.exp):
        optimizer = ekf(likelihood=likelihood, prior_var=2.0)
        guess = posterior(optimizer.init(1.5), 1.5).predict(jnp.dot, [1.0])
        expected, _ = integrate.quad(
            lambda z, f=link: f(z) * stats.norm.pdf(z, 1.5, 2**0.5), -20, 20
        )
        assert_allclose(guess.mean, expected, rtol=1e-3)


class Exponential(ipmfilter.Likelihood):
    def log_prob(self, output, target):
        return -output - target * jnp.exp(-output)

    def moments(self, output):
        return jnp.exp(output), jnp.exp(2 * output)


def test_a_users_own_likelihood():
    y = np.random.default_rng(0).exponential(7.0, 900)
    got = belief(*by_fit(ekf(likelihood=Exponential()), np.ones((900, 1)), y, 10, epochs=3))
    assert_belief(got, (np.log([y.mean()]), np.array([[1 / 900]])), 0.2, 0.03)


def test_labels_out_of_range_are_refused_or_counted():
    run = lambda y: fit(
        ekf(likelihood=categorical()), jnp.multiply, jnp.zeros(3), np.ones((3, 3)), y
    )
    with pytest.raises(ValueError, match="3 logits.*got 3"):
        run(np.array([0, 3, 1]))
    assert jax.jit(run)(np.array([-1, 3, 1])).skipped == 2


def test_ipm_with_a_likelihood_is_implicit_sgd():
    theta, _ = by_fit(ipm(likelihood=bernoulli(), prior_var=50.0), [[2.0]], [1])
    assert_allclose(
        theta, optimize.brentq(lambda u: u - 100 * special.expit(-2 * u), 0, 10), rtol=1e-3
    )


@every_way
def test_a_quadratic_penalty_is_ridge_regression(drive, batch_size):
    x, y = regression(100, 4)
    rough = np.diff(np.eye(4), axis=0)
    penalty = lambda p: 15 * p @ p + 40 * jnp.sum((rough @ p) ** 2)
    cov = np.linalg.inv(x.T @ x + 30 * np.eye(4) + 80 * rough.T @ rough)
    got = belief(*drive(kalman(noise_var=1.0, penalty=penalty), x, y, batch_size))
    assert_belief(got, (cov @ x.T @ y, cov))


def test_a_smoothed_l1_penalty_reaches_the_batch_optimum():
    x, y = regression(200, 6)
    cost = lambda p: np.sum((y - x @ p) ** 2) / 2 + 100 * np.sum(np.sqrt(p**2 + 1e-4))
    theta, _ = by_fit(
        kalman(noise_var=1.0, penalty=lambda p: 100 * jnp.sum(jnp.sqrt(p**2 + 1e-4))), x, y
    )
    assert_allclose(theta, optimize.minimize(cost, np.zeros(6)).x, atol=2e-3)


@pytest.mark.parametrize("scale", [1e-5, 1.0, 1e8])
def test_gradient_filter_neither_stalls_nor_diverges_at_any_scale(scale):
    x, y = regression(1000, 8, seed=3, noise=0.1, scales=np.logspace(-1, 1, 8))
    theta, _ = by_fit(ipmfilter.gradient_filter(), x, y * scale, 20, epochs=30, key=KEY)
    assert np.sqrt(np.mean((x @ theta / scale - y) ** 2)) < 0.12


@pytest.mark.parametrize("batch_size", [1, 16])
def test_five_passes_over_rows_sorted_by_label_match_statsmodels_glm(batch_size):
    data = sm.datasets.anes96.load_pandas()
    order = np.argsort(data.data["vote"].to_numpy(), kind="stable")
    x, y = sm.add_constant(data.exog).to_numpy()[order], data.data["vote"].to_numpy()[order]
    exact = sm.GLM(y, x, family=sm.families.Binomial()).fit()
    got = belief(*by_fit(ekf(likelihood=bernoulli()), x, y, batch_size, epochs=5))
    assert_belief(got, (exact.params, exact.cov_params()), 0.3, 0.07)


def test_gradient_filter_learns_a_classifier():
    x, y = datasets.load_digits(return_X_y=True)
    model = lambda p, row: jax.nn.relu(row @ p[0]) @ p[1]
    start = tuple(jax.random.normal(KEY, shape) / shape[0] ** 0.5 for shape in ((64, 32), (32, 10)))
    settings = {"epochs": 5, "key": KEY, "likelihood": categorical()}
    theta, _ = by_fit(
        ipmfilter.gradient_filter(), x[::2] / 16, y[::2], 32, model, start, **settings
    )
    assert np.mean(model(theta, x[1::2] / 16).argmax(1) == y[1::2]) > 0.9


@pytest.mark.filterwarnings("ignore:The outcomes are separated")
def test_many_epochs_on_separable_classes_stay_accurate():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    x = sm.add_constant(stats.zscore(x))
    result = fit(
        ekf(likelihood=bernoulli()), jnp.dot, jnp.zeros(31), x, y, epochs=30, record_every=569
    )
    assert np.mean((result.history @ x.T > 0) == y, axis=1).min() > 0.97


def test_a_count_that_is_an_outlier_is_left_out():
    y = np.random.default_rng(0).poisson(20.0, 300)
    spiked = np.where(np.arange(300) == 200, 5000, y)
    optimizer = ekf(likelihood=poisson(), outlier_threshold=6)
    theta, _ = by_fit(optimizer, np.ones((300, 1)), spiked, start=jnp.array([3.0]))
    assert_allclose(theta, np.log(y.mean()), atol=0.01)
