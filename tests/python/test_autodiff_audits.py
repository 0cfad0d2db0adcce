"""A template's derivative is right or raises, and rounding alone never makes it raise."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autodiff_support import HEADER, agree, along_itself, gradient, positive
from support import close, fails, random, run

import jaxsplice as js

FAULTS = f"""{HEADER}
template <class T> void soften(T x, T& y) {{ y = sqrt(x * x + T(std::is_same_v<T, float> ? 1e-3 : 1e-12)); }}
JAXSPLICE_DIFFERENTIABLE(soften, "()->()", soften);
template <class T> void remember(js::In<T, 1> x, T& y) {{
  static thread_local T last_x = -1, last_y = 0;
  if (x[0] != last_x) last_x = x[0], last_y = exp(x[0]) * x[1];
  y = last_y + x[2];
}}
JAXSPLICE_DIFFERENTIABLE(remember, "(n)->()", remember);
"""


def test_another_value_or_a_kept_number_fails_every_time():
    lib = js.cpp.load_inline(FAULTS)
    for _ in range(3):
        with fails("computes another value when T is a class"):
            jax.grad(lambda x: lib.soften(x).sum())(jnp.array([5.0, 0.01, 7.0])).block_until_ready()
        with fails("keeps a T that depends on an operand"):
            jax.grad(lambda x: lib.remember(x).sum())(jnp.ones((2, 50))).block_until_ready()


@pytest.mark.slow
def test_a_prebuilt_library_is_audited_too(tmp_path):
    options = ["-std=c++17", "-shared", "-fPIC", f"-I{js.cpp.include_dir()}"]
    run("c++", *options, "-xc++", "-", "-o", tmp_path / "lib.so", input=FAULTS)
    lib = js.cpp.load_library(tmp_path / "lib.so")
    with fails("computes another value"):
        jax.jvp(lib.soften, (0.01,), (1.0,))[1].block_until_ready()
    with fails("keeps a T"):
        jax.jvp(lib.remember, (jnp.ones(3),), (jnp.ones(3),))[1].block_until_ready()


def test_cancellation_chaos_constants_and_workspaces_are_no_faults():
    f = js.cpp.load_inline(f"""{HEADER} #include <vector>
        template <class T> void f(T x, T& lost, T& chaos, T& kept) {{
          lost = (1.0 + x * 1e-6) * (1.0 - x * 1e-6) - 1.0 + (x * 0.1 * 10.0 - x);
          chaos = x / 2;
          for (int k = 0; k < 40; ++k) chaos = 3.9 * chaos * (1.0 - chaos);
          static const T root = sqrt(T(2));
          static thread_local std::vector<T> work(2);
          work[0] = x, work[1] = root;
          kept = work[0] * work[1] + js::stop_gradient(x);
        }}
        JAXSPLICE_DIFFERENTIABLE(f, "()->(),(),()", f);""").f
    x = positive(5000)
    close(jax.jvp(f, (x,), (np.ones_like(x),))[1][2], np.full_like(x, 2**0.5))


GLOBALS = f"""{HEADER} #include <vector>
    std::vector<double> gains(1, 1.0);
    float set_gain(float value) {{ return gains[0] = value; }}
    JAXSPLICE_KERNEL(set_gain, "()->()", set_gain);
    template <class T> void amplify(T x, T& y) {{ y = gains[0] * x * x; }}
    JAXSPLICE_DIFFERENTIABLE(amplify, "()->()", amplify);
"""


def test_a_derivative_sees_the_globals_that_another_kernel_sets():
    lib = pickle.loads(pickle.dumps(js.cpp.load_inline(GLOBALS)))
    lib.set_gain(5.0).block_until_ready()
    assert jax.grad(lib.amplify)(2.0) == 20 and jax.hessian(lib.amplify)(0.0) == 10
    with pytest.raises(js.DerivativeError, match="order 3 is needed.*write to gains. Make those const"):
        jax.grad(jax.hessian(lib.amplify))(2.0)


def test_it_raises_if_it_cannot_be_built_to_see_them():
    lib = js.cpp.load_inline(f"""{GLOBALS}
        template <class T> void lossy(T x, T& y) {{ y = double(x); }}
        JAXSPLICE_DIFFERENTIABLE(lossy, "()->()", lossy);""")
    assert lib.lossy(2.0) == 2
    with pytest.raises(js.DerivativeError, match="would not see what other kernels write to gains"):
        jax.grad(lib.amplify)(2.0)


@pytest.mark.slow
def test_eigen_is_right_or_raises_where_entries_are_zero():
    source = f"""{HEADER} #include <Eigen/Eigenvalues>
        template <class T> __attribute__((noinline)) void root(js::In<T, 2> a, js::Out<T, 2> y) {{
          using Matrix = Eigen::Matrix<T, 3, 3>;
          const Matrix m = Matrix::Map(a.data());
          Matrix::Map(y.data()) = Eigen::SelfAdjointEigenSolver<Matrix>(m + m.transpose()).operatorSqrt();
        }}
        JAXSPLICE_DIFFERENTIABLE(root, "(3,3)->(3,3)", root);"""
    ours = js.cpp.load_inline(source, include_dirs="/usr/include/eigen3", flags=["-O1"]).root

    def theirs(a):
        values, vectors = jnp.linalg.eigh(a + a.mT)
        return vectors * jnp.sqrt(values)[..., None, :] @ vectors.mT

    many = random(3000, 3, 3) / 4 + np.diag(np.float32([2, 4, 7]))
    agree(along_itself, ours, theirs, many, tolerance=2e-3)
    many[2222] = np.diag([2, 4, 7])
    for transform in (along_itself, gradient()):
        with fails("where entries are nearly zero"):
            jax.block_until_ready(transform(ours)(many))


@pytest.mark.slow
def test_eigens_svd_is_right_or_raises_near_symmetric_and_diagonal_matrices():
    source = f"""{HEADER} #include <Eigen/SVD>
        template <class T> T weighted(js::In<T, 2> a) {{
          using Matrix = Eigen::Matrix<T, 3, 3>;
          const auto values = Eigen::JacobiSVD<Matrix>(Matrix::Map(a.data())).singularValues();
          return values[0] - 2 * values[1] + values[2] / 2;
        }}
        JAXSPLICE_DIFFERENTIABLE(weighted, "(3,3)->()", weighted);"""
    ours = jax.jit(jax.grad(js.cpp.load_inline(source, include_dirs="/usr/include/eigen3", flags=["-O1"]).weighted))

    def outcomes(matrices):
        for a in matrices:
            left, _, right = np.linalg.svd(a.astype(np.float64))
            try:
                yield "right" if abs(ours(a) - left * [1, -2, 0.5] @ right).max() < 0.05 else "wrong"
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                assert "nearly symmetric" in str(error)
                yield "raises"

    general = random(100, 3, 3)
    assert set(outcomes(general)) == {"right"}
    assert "wrong" not in outcomes(general @ general.mT + np.eye(3, dtype=np.float32))
    # Here the errors are small, and two directions can miss one, as docs/templates.md says.
    assert list(outcomes(np.diag(np.float32([1, 2, 4])) + 1e-5 * general)).count("wrong") <= 5
