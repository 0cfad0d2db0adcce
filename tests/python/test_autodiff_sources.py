"""What a differentiable template may contain, its errors, and how its derivatives are built."""

import shutil

import autodiff_support as plain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from autodiff_support import HEADER, agree, gradient, loss, positive
from support import close, fails, random

import jaxsplice as js
from jaxsplice._toolchain import cache


def scalar(body, before="", start=HEADER, **options):
    source = f"""{start} {before}
        template <class T> void f(T x, T& y) {{ {body}; }}
        JAXSPLICE_DIFFERENTIABLE(f, "()->()", f);"""
    return js.cpp.load_inline(source, **options).f


def test_eigen(x64):
    source = """
        #include <Eigen/Dense>
        #include <jaxsplice/autodiff.h>
        template <class T> void f(js::In<T, 2> a, js::In<T, 1> b, js::Out<T, 1> solved, T& rest) {
          const Eigen::Map<const Eigen::Matrix<T, 9, 9, Eigen::RowMajor>> matrix(a.data());
          const Eigen::Matrix<T, 9, 1> right(b.data());
          Eigen::Matrix<T, 9, 1>::Map(solved.data()) = matrix.template triangularView<Eigen::Lower>().solve(right);
          const Eigen::Matrix<T, 3, 3> corner = matrix.template topLeftCorner<3, 3>();
          const Eigen::Matrix<T, 3, 1> u = corner.inverse() * right.template tail<3>();
          rest = corner.determinant() + (2.0 * u).cross(corner.col(0)).norm() + u.array().sin().sum();
        }
        JAXSPLICE_DIFFERENTIABLE(f, "(9,9),(9)->(9),()", f);"""

    def twin(a, b):
        u = jnp.linalg.solve(a[:3, :3], b[-3:])
        rest = jnp.linalg.det(a[:3, :3]) + jnp.linalg.norm(jnp.cross(2 * u, a[:3, 0])) + jnp.sin(u).sum()
        return jax.scipy.linalg.solve_triangular(a, b, lower=True), rest

    kernel = js.cpp.load_inline(source, include_dirs="/usr/include/eigen3").f
    right = np.arange(9.0)  # Eigen's own solver would skip the zero, and so lose its derivative
    agree(gradient(0, 1), kernel, twin, random(9, 9, dtype=float) + 4 * np.eye(9), right)


RULES = """
    double solve(double m, double e) {
      double x = m;
      for (int i = 0; i < 200; ++i) x = m + e * std::sin(x);
      return x;
    }
    template <class T> T anomaly(T m, T e) {
      return js::with_derivatives(solve, [](auto, auto e, auto x) { return 1 / (1 - e * cos(x)); },
                                  [](auto, auto e, auto x) { return sin(x) / (1 - e * cos(x)); })(m, e);
    }
    template <class T> T bessel(int n, T x) {
      const auto slope = [](int n, auto x) { return (bessel(n - 1, x) - bessel(n + 1, x)) / 2; };
      return js::with_derivatives([](int n, double x) { return ::jn(n, x); }, nullptr, slope)(n, x);
    }
"""


def test_rules_for_inner_functions(x64):
    f = scalar("y = anomaly<T>(x, x / 4) + bessel(2, x)", RULES)
    iterated = lambda x: jax.lax.fori_loop(0, 200, lambda _, y: x + x / 4 * jnp.sin(y), x)
    for order in range(4):
        close(f(1.3), iterated(1.3) + scipy.special.jvp(2, 1.3, order), 1e-12)
        f, iterated = jax.grad(f), jax.jacfwd(iterated)


def test_a_missing_rule_is_an_error():
    f = scalar(
        "y = js::with_derivatives([](double a, double b) { return a * b; }, [](double, double b) { return b; }, "
        "nullptr)(x, x > 0 ? js::stop_gradient(x) : x)"
    )
    assert jax.grad(f)(2.0) == 2
    with fails("has no rule for.*stop_gradient"):
        jax.grad(f)(-2.0).item()
    with fails("a higher derivative needs that of a rule.*`auto`"):
        jax.grad(jax.grad(f))(2.0).item()


@pytest.mark.parametrize(
    ("body", "start", "remedy"),
    [
        ("y = early(x)", "#include <cmath>\ntemplate <class T> T early(T x) { return std::exp(x); }\n", "not std::exp"),
        ("y = static_cast<double>(x)", "", r"casts a T.*js::value\(x\)"),
        ("y = opaque(x)", "double opaque(double x) { return x; }\n", "error.*opaque"),
    ],
)
def test_what_would_lose_a_derivative_does_not_compile(body, start, remedy):
    f = scalar(body, start=start + HEADER)
    assert f(1.0) >= 1
    message = rf"(?s)^cannot differentiate f.*js::with_derivatives.*inline.cpp.*{remedy}"
    with pytest.raises(js.CompileError, match=message):
        jax.grad(f)(1.0)


def test_the_users_function_of_a_known_name_is_the_one_that_is_differentiated(x64):
    source = f"""{HEADER}
        template <class T> T log(T x) {{ return x; }}  // for a double too, C's own is preferred to this
        template <class T> T digamma(T x) {{ return 5 * x; }}
        template <class T> T expint(T x) {{ return 7 * x; }}
        namespace model {{
        template <class T> T abs(T x) {{ return sqrt(x * x + 1); }}
        template <class T> T max(T a, T b) {{ return a * b; }}
        template <class T> T f(T x) {{ return abs(x) + max(x, x) + log(x) + digamma(x) + expint(x) + ::exp(x); }}
        }}
        JAXSPLICE_DIFFERENTIABLE(f, "()->()", model::f);"""
    ours, twin = js.cpp.load_inline(source).f, lambda x: jnp.sqrt(x * x + 1) + x * x + jnp.log(x) + 12 * x + jnp.exp(x)
    for transform in (lambda f: f, jax.grad, jax.hessian):
        close(transform(ours)(0.5), transform(twin)(0.5), 1e-12)


def test_complex_locals_on_the_axes(x64):
    source = f"""#include <complex>
        {HEADER}
        template <class T> void f(js::In<T, 1> x, js::Out<T, 1> y) {{
          const std::complex<T> z(x[0], x[1]);
          const auto w = sqrt(z + T(x[0] == x[1])) + std::pow(z, T(2)) + pow(z + T(2), z) + pow(x[0] + 1, z);
          y[0] = w.real(), y[1] = w.imag();
        }}
        JAXSPLICE_DIFFERENTIABLE(f, "(2)->(2)", f);"""

    def twin(x):
        z = x[0] + 1j * x[1]
        w = jnp.sqrt(z + (x[0] == x[1])) + z * z + jnp.exp(z * jnp.log(z + 2)) + jnp.exp(z * jnp.log(x[0] + 1))
        return jnp.stack([w.real, w.imag])

    kernel, points = js.cpp.load_inline(source).f, np.array([[0.5, 0], [0, 0.5], [0, 0], [0.3, -0.8]])
    for transform in (jax.jacfwd, jax.hessian):
        close(jax.vmap(transform(kernel))(points), jax.vmap(transform(twin))(points), 1e-12)


def test_atan2_of_any_size():
    angle = scalar("y = atan2(x, 2 * js::stop_gradient(x))")
    np.testing.assert_allclose(jax.vmap(jax.grad(angle))(jnp.array([1e-22, 1e21])), [0.4e22, 0.4e-21], 1e-6)


def test_openmp_reductions():
    body = """T sum = 0;
        _Pragma("omp parallel for reduction(+ : sum)") for (int i = 0; i < 4; ++i) sum += i * x * x;
        y = sum"""
    assert jax.grad(scalar(body, flags=["-fopenmp"]))(1.0) == 12


def test_threads_of_its_own_are_refused():
    source = f"""{HEADER} #include <thread>
        template <class T> void f(js::In<T, 1> x, T& y) {{ std::thread([&] {{ y = x[0] * x[1]; }}).join(); }}
        JAXSPLICE_DIFFERENTIABLE(f, "(n)->()", f);"""
    with fails("threads of its own.*parallel_for"):
        jax.grad(js.cpp.load_inline(source).f)(jnp.ones(20)).block_until_ready()


def test_too_many_parameters():
    names = [f"x{i}" for i in range(40)]
    source = f"""{HEADER}
        template <class T> void f({"".join(f"T {x}, " for x in names)} T& y) {{ y = {" * ".join(names)}; }}
        JAXSPLICE_DIFFERENTIABLE(f, "{",".join(["()"] * 40)}->()", f);"""
    f = js.cpp.load_inline(source).f
    close(np.array(jax.grad(f, range(20))(*[2.0] + [1.0] * 39)), [1] + [2] * 19)
    with pytest.raises(js.DerivativeError, match="over 64 arrays.*Pack"):
        jax.grad(f, range(40))(*[1.0] * 40)


def test_derivatives_are_built_when_needed_from_the_source_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSPLICE_CACHE_DIR", str(tmp_path / "cache"))
    (folder := tmp_path / "my model").mkdir()
    (folder / "rate.h").write_text("constexpr int kRate = 3;\n")
    source = """#include "rate.h"
        #include <jaxsplice/autodiff.h>
        template <class T> void f(T x, T& y) { y = abs(x) * x * kRate * N; }
        JAXSPLICE_DIFFERENTIABLE(f, "()->()", f);"""
    (folder / "f.cpp").write_text(source.replace("\n", "\r\n"), encoding="utf-16")
    old = js.cpp.load(folder / "f.cpp", defines={"N": 1}).f
    assert old(0.5) == 0.75
    assert len(cache.entries()) == 1
    (folder / "rate.h").write_text("constexpr int kRate = 5;\n")
    new = js.cpp.load(folder / "f.cpp", defines={"N": 1}).f
    assert jax.grad(new)(1.0) == 10
    assert len(cache.entries()) == 2
    shutil.rmtree(folder)
    assert jax.grad(old)(1.0) == 6


def test_a_change_that_cannot_be_undone_is_an_error(tmp_path):
    (tmp_path / "rate.h").write_text("constexpr int kRate = 3;\n")
    f = scalar("y = x * kRate", '#include "rate.h"', flags=[f"-I{tmp_path}"])
    (tmp_path / "rate.h").write_text("constexpr int kRate = 5;\n")
    with pytest.raises(js.CompileError, match="rate.h has changed since the kernel was loaded"):
        jax.grad(f)(1.0)


@pytest.mark.slow
def test_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    lib = js.cpp.load(plain.SOURCE, flags=["-Wall", "-Wextra", "-Werror"])
    agree(lambda f: jax.hessian(loss(f)), lib.rosenbrock, plain.rosenbrock, positive(10) / 9)
    agree(gradient(0, 1, 2), lib.wave, plain.wave, random(40), random(1), random(40, seed=1))
