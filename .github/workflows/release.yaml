# Needs the repository variables REGISTRY (HOST/PATH) and REGISTRY_USER, and the secret REGISTRY_PASSWORD.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REGISTRY: ${{ vars.REGISTRY }}

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.check.outputs.version }}
    steps:
      - uses: actions/checkout@v4
      - id: check
        run: |
          version=$(python3 -c 'import tomllib; print(tomllib.load(open("pyproject.toml", "rb"))["project"]["version"])')
          [ "$GITHUB_REF_NAME" = "v$version" ] || { echo "The tag is $GITHUB_REF_NAME, but pyproject.toml says $version."; exit 1; }
          [ -n "$REGISTRY" ] || { echo "Set the repository variable REGISTRY."; exit 1; }
          echo "version=$version" >>"$GITHUB_OUTPUT"

  images:
    needs: [test, version]
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      id-token: write
    strategy:
      matrix:
        include:
          - {target: fedkeel, name: fedkeel}
          - {target: torch, name: fedkeel-torch}
    env:
      NAME: ${{ matrix.name }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for torch's CUDA build
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: docker/setup-buildx-action@v3
      - uses: sigstore/cosign-installer@v3
      - name: Log in
        env:
          LOGIN: ${{ vars.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: printenv PASSWORD | docker login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin
      - id: build
        uses: docker/build-push-action@v6
        with:
          context: .
          target: ${{ matrix.target }}
          tags: ${{ vars.REGISTRY }}/${{ matrix.name }}:${{ needs.version.outputs.version }}
          push: true
      - uses: anchore/sbom-action@v0
        with:
          image: ${{ vars.REGISTRY }}/${{ matrix.name }}@${{ steps.build.outputs.digest }}
          output-file: ${{ matrix.name }}.spdx.json
          upload-artifact: false
          upload-release-assets: false
      - name: Sign the image and its SBOM
        env:
          DIGEST: ${{ steps.build.outputs.digest }}
        run: |
          cosign sign --yes "$REGISTRY/$NAME@$DIGEST"
          cosign attest --yes --type spdxjson --predicate "$NAME.spdx.json" "$REGISTRY/$NAME@$DIGEST"
          echo "$DIGEST" >"$NAME.digest"
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.name }}
          path: ${{ matrix.name }}.*

  publish:
    needs: [version, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      id-token: write
    env:
      VERSION: ${{ needs.version.outputs.version }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - uses: sigstore/cosign-installer@v3
      - name: Build the wheel
        run: pipx run build --outdir dist
      - uses: actions/download-artifact@v4
        with:
          pattern: image-*
          merge-multiple: true
          path: dist
      - name: Log in
        env:
          LOGIN: ${{ vars.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          printenv PASSWORD | docker login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin
          printenv PASSWORD | helm registry login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin
      - name: Package the chart with the published images, and sign it
        run: |
          sed -i "s|repository: localhost/|repository: $REGISTRY/|" charts/fedkeel/values.yaml
          helm package charts/fedkeel --destination dist
          digest=$(helm push "dist/fedkeel-$VERSION.tgz" "oci://$REGISTRY/charts" 2>&1 | sed -n 's/^Digest: //p')
          cosign sign --yes "$REGISTRY/charts/fedkeel@$digest"
      - name: Sign the files, and draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          for file in dist/*; do cosign sign-blob --yes --bundle "$file.sigstore.json" "$file"; done
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes dist/*
