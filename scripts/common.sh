# Shared by the test scripts, which source it.
# shellcheck shell=bash disable=SC2034
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# What scripts/install-test-tools fetches, and no package manager puts on the PATH.
tools=$HOME/.cache/redpoll-tests
bochs_root=$tools/bochs
python=$tools/python
oldest_rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml").0
cross_rust=$tools/rust-$oldest_rust

# Where cargo puts the debug build.
built=${CARGO_TARGET_DIR:-$root/target}/debug
export REDPOLL_TESTS_STARTED=${REDPOLL_TESTS_STARTED:-$(date +%s)}

step() {
    local seconds=$(($(date +%s) - REDPOLL_TESTS_STARTED))
    printf '\n== %d:%02d %s\n' $((seconds / 60)) $((seconds % 60)) "$*" >&2
}

# skip WHAT REASON: says that a check did not run. In CI that is a failure.
skip() {
    if [[ ${CI:-} == true ]]; then
        echo "error: $1 cannot be skipped in CI: $2" >&2
        exit 1
    fi
    echo "SKIPPED $1: $2" >&2
}

# needs WHAT TOOL...: succeeds if every command or file is there, and otherwise skips WHAT.
needs() {
    local what=$1 tool
    shift
    for tool; do
        if ! command -v "$tool" >/dev/null && [[ $tool != /* || ! -e $tool ]]; then
            skip "$what" "$tool is missing (see docs/testing.md)"
            return 1
        fi
    done
}

# python_packages WHAT FILE: installs the requirements in FILE in the tests' own environment, or skips WHAT.
python_packages() {
    needs "$1" python3 || return 1
    if ! { [[ -e $python/bin/pip ]] || python3 -m venv "$python"; } ||
        ! "$python/bin/pip" install --quiet --disable-pip-version-check --no-compile -r "$2"; then
        skip "$1" "the Python packages in $2 cannot be installed"
        return 1
    fi
}

# Builds the command and the libraries, and writes the models that clients in other languages open.
build_for_clients() {
    # A part of the workspace would resolve other features, and so build its dependencies again.
    cargo test --quiet --workspace --no-run
    export REDPOLL_TEST_MODELS=$built/test-models
    "$built/examples/write_models" "$REDPOLL_TEST_MODELS"
}

# Cargo of the oldest supported Rust, which has the other systems' standard libraries. It gets a
# target folder of its own, so that the two compilers do not rebuild each other's work.
cross_cargo() {
    PATH=$cross_rust/bin:$PATH CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}/cross cargo "$@"
}
