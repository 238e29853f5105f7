# Posts `stopwell diff` on each pull request, and fails on a real regression or on stale results.
# A change whose rows cannot be paired passes only with the label stopwell-accept.
name: Stopwell

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]

permissions: {}

concurrency:
  group: stopwell-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  diff:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
    outputs:
      report: ${{ steps.diff.outputs.report }}
    defaults:
      run:
        working-directory: __STUDY__
    steps:
      # The pull request as merged, and its first parent, which is the base branch.
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "__PYTHON__"
      - name: Install Stopwell without the frameworks
        run: |
          grep '==' __PINS__ > "$RUNNER_TEMP/pins.txt"
          pip install --quiet -c "$RUNNER_TEMP/pins.txt" numpy pydantic pyyaml ruamel.yaml safetensors scipy tabulate
          pip install --quiet --no-deps __SOURCE__
      - name: Compare with the base branch
        id: diff
        env:
          ACCEPT: ${{ contains(github.event.pull_request.labels.*.name, 'stopwell-accept') && 'yes' || '' }}
        run: |
          status=0
          stopwell diff 'HEAD^1' --md --check ${ACCEPT:+--accept} > "$RUNNER_TEMP/report.md" || status=$?
          if [ ! -s "$RUNNER_TEMP/report.md" ]; then
            echo "### Stopwell could not compare this change. The job's log says why." > "$RUNNER_TEMP/report.md"
          fi
          cat "$RUNNER_TEMP/report.md" >> "$GITHUB_STEP_SUMMARY"
          echo "report=$(gzip < "$RUNNER_TEMP/report.md" | base64 -w0)" >> "$GITHUB_OUTPUT"
          exit "$status"

  # Apart, so that the pull request's code never holds a token that can write. A fork gets the job summary alone.
  comment:
    needs: diff
    if: >-
      !cancelled() && needs.diff.outputs.report != '' && github.actor != 'dependabot[bot]' &&
      github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      pull-requests: write
    steps:
      - name: Keep one comment up to date
        shell: python
        env:
          TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          REPORT: ${{ needs.diff.outputs.report }}
        run: |
          import base64, gzip, itertools, json, os, urllib.request

          def call(method, path, body=None):
              url = f"{os.environ['GITHUB_API_URL']}/repos/{os.environ['GITHUB_REPOSITORY']}/issues/{path}"
              headers = {"Authorization": f"Bearer {os.environ['TOKEN']}", "Content-Type": "application/json"}
              request = urllib.request.Request(url, body and json.dumps(body).encode(), headers, method=method)
              return json.load(urllib.request.urlopen(request, timeout=30))

          mark, comments = "<!-- stopwell diff -->\n", f"{os.environ['NUMBER']}/comments"
          pages = itertools.takewhile(bool, (call("GET", f"{comments}?per_page=100&page={n}") for n in itertools.count(1)))
          ours = [c for page in pages for c in page if c["user"]["type"] == "Bot" and c["body"].startswith(mark)]
          body = {"body": mark + gzip.decompress(base64.b64decode(os.environ["REPORT"])).decode()}
          call(*(("PATCH", f"comments/{ours[0]['id']}") if ours else ("POST", comments)), body)
