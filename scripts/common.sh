# Shared by the test scripts, which source it.
# shellcheck shell=bash disable=SC2034
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# What scripts/install-test-tools fetches, and no package manager puts on the PATH.
tools=$HOME/.cache/redpoll-tests
bochs_root=$tools/bochs
oldest_rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml").0
cross_rust=$tools/rust-$oldest_rust

step() {
    printf '\n== %s\n' "$*" >&2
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

# Cargo of the oldest supported Rust, which has the other systems' standard libraries. It gets a
# target folder of its own, so that the two compilers do not rebuild each other's work.
cross_cargo() {
    PATH=$cross_rust/bin:$PATH CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}/cross cargo "$@"
}
