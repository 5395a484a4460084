# A tag such as v0.1.0 publishes ghcr.io/OWNER/REPOSITORY:0.1.0-cu13 and :0.1.0-cu129.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read
  packages: write

jobs:
  image:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        service: [cu13, cu129]
    env:
      SERVICE: ${{ matrix.service }}
    steps:
      - uses: actions/checkout@v4
      - name: Name the image after the version
        run: |
          grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
          echo "CAKE_TAG=${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"
          echo "CAKE_IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"
      - name: Make room for the CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - name: Build
        run: docker compose build "$SERVICE"
      - name: Check that it holds the build that it claims
        run: >
          docker compose run --rm "$SERVICE" env -u CAKE_BUILD python -c
          'import sys, torch, triton; from cake.host.builds import own_build;
          sys.exit(own_build() != sys.argv[1])' "$SERVICE"
      - name: Push
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker compose push "$SERVICE"
