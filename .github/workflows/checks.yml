name: checks
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        session:
          - lint
          - typecheck
          - docs
          - installs
          - conda
          - recipe
          - matrix(cuda='none', torch='2.10')
          - matrix(cuda='12.6', torch='2.12')
          - matrix(cuda='13.2', torch='2.14')
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: pipx run nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
