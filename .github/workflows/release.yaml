name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - id: names
        name: Check that the tag, the package and the chart agree
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" pyproject.toml
          grep -Fx "version: $version" charts/pdcluster/Chart.yaml
          grep -Fx "appVersion: $version" charts/pdcluster/Chart.yaml
          echo "version=$version" >>"$GITHUB_OUTPUT"
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_OUTPUT"

  images:
    needs: version
    runs-on: ubuntu-24.04
    permissions: {contents: read, packages: write}
    strategy:
      matrix:
        include:
          - {target: operator, device: cpu, suffix: "", platforms: "linux/amd64,linux/arm64"}
          - {target: engine, device: cpu, suffix: -cpu, platforms: "linux/amd64,linux/arm64"}
          - {target: engine, device: cuda, suffix: -cuda, platforms: linux/amd64}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - if: matrix.device == 'cuda'
        name: Make room for the CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - uses: docker/build-push-action@v6
        with:
          context: .
          target: ${{ matrix.target }}
          build-args: DEVICE=${{ matrix.device }}
          platforms: ${{ matrix.platforms }}
          push: true
          tags: ${{ needs.version.outputs.registry }}/pdcluster-${{ matrix.target }}:${{ needs.version.outputs.version }}${{ matrix.suffix }}
          labels: org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}

  chart:
    needs: [version, images]
    runs-on: ubuntu-24.04
    permissions: {contents: read, packages: write}
    env:
      REGISTRY: ${{ needs.version.outputs.registry }}
      TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Publish the chart, pointed at those images
        run: |
          yq --inplace '.image.registry = strenv(REGISTRY)' charts/pdcluster/values.yaml
          helm package charts/pdcluster
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm push pdcluster-*.tgz "oci://$REGISTRY/charts"
