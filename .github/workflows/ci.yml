name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 90
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: release, command: ci/test && ci/clients && ci/python && ci/package}
          - {name: python, command: ci/python --install && ci/adapters}
          - {name: asan, command: ci/test asan}
          - {name: tsan, command: ci/test tsan}
          - {name: libfuzzer, command: ci/test libfuzzer}
          - {name: coverage, command: ci/coverage 10}
          - {name: lint, command: ci/lint}
    env:
      CCACHE_DIR: /cache/ccache
      XDG_CACHE_HOME: /cache
    steps:
      - run: apt-get update -qq && apt-get install -y -qq git ca-certificates
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD"
      - uses: actions/cache@v4
        with:
          path: /cache
          key: ${{ matrix.name }}-${{ github.sha }}
          restore-keys: ${{ matrix.name }}-
      - run: ${{ matrix.command }}
