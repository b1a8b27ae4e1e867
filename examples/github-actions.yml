# Audit your inference servers each night and on every pull request. Copy this to .github/workflows/,
# and list the targets in sidelight.toml:
#
#   [[target]]
#   name = "chat"
#   kind = "endpoint"
#   url = "http://127.0.0.1:8080/v1"
#   api-key-env = "FIRST_KEY"
#   other-key-env = "SECOND_KEY"
name: Side channels

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

jobs:
  audit:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: read
      security-events: write # to upload SARIF
    env:
      # Two tenants of the server that this job starts. They protect nothing else.
      FIRST_KEY: first-tenant
      SECOND_KEY: second-tenant
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install Sidelight
        env:
          # A repository variable: the git URL of your copy, ending in @COMMIT.
          SOURCE: ${{ vars.SIDELIGHT_GIT_URL }}
        run: pip install "git+$SOURCE"

      - name: Start your server
        run: |
          ./serve.sh > server.log 2>&1 & # yours: it listens on port 8080 and accepts both keys
          curl --silent --fail --output /dev/null --retry 60 --retry-delay 2 --retry-all-errors \
            --header "Authorization: Bearer $FIRST_KEY" http://127.0.0.1:8080/v1/models

      # This step is the gate. To accept known leaks, commit a run's JSON files and add --baseline DIR.
      - name: Audit
        run: >-
          sidelight audit all --config sidelight.toml --out results
          --sarif results/report.sarif --junit results/junit.xml

      - uses: github/codeql-action/upload-sarif@v4
        if: ${{ !cancelled() && hashFiles('results/report.sarif') != '' }}
        with:
          sarif_file: results/report.sarif
          category: sidelight

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: sidelight
          path: |
            results
            server.log
