name: offload
on: [push, pull_request]
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: @INSTALL_TOOLS@
      - name: Install xdpfit
        env:
          # Set this variable of the repository to the Git URL that you get xdpfit from.
          XDPFIT_REPOSITORY: ${{ vars.XDPFIT_REPOSITORY }}
        run: cargo install --locked --git "${XDPFIT_REPOSITORY:?set it in the settings of the repository}" xdpfit
      - run: xdpfit build
      - run: xdpfit check target/xdpfit --format github
      - run: xdpfit run target/xdpfit/my_project.v3.o --maps tests/maps.json --expect tests/packets.json
      - run: @BUILD_APP@
