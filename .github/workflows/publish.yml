name: Publish to the Comfy Registry

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  publish:
    needs: test
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # A published version can never be changed.
      - name: Check the version, the publisher and the address
        shell: python
        run: |
          import os, sys, tomllib
          with open("pyproject.toml", "rb") as file:
              settings = tomllib.load(file)
          project = settings["project"]
          if os.environ["GITHUB_REF_NAME"] != f"v{project['version']}":
              sys.exit(f"The tag is not v{project['version']}, the version in pyproject.toml.")
          if not settings["tool"]["comfy"]["PublisherId"] or "/OWNER/" in str(settings):
              sys.exit("Fill in PublisherId, Repository and Icon in pyproject.toml. See docs/maintainers/publishing.md.")
      - uses: Comfy-Org/publish-node-action@v1
        with:
          personal_access_token: ${{ secrets.REGISTRY_ACCESS_TOKEN }}
