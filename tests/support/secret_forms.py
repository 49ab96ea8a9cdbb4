"""Places where people put a secret. SECRET stands for it."""

import json
import shlex

IN_ARGUMENTS = [
    "--api-key SECRET",
    "--api-key first SECRET",
    "--api-key=first SECRET",
    "--api_key=SECRET",
    "--api-k SECRET",
    "--hf-token SECRET",
    "-hft SECRET",
    "--some-new-flag SECRET",
    "--some-new-flag=SECRET",
    "-a SECRET",
    "-u me:SECRET",
    "--user me:SECRET",
    "--dtype float32 SECRET",
    "SECRET",
    "HF_TOKEN_READ=SECRET",
    "REDIS_PASS=SECRET",
    "ANYTHING=SECRET",
    "lower_case=SECRET",
    "-H 'X-API-Key: SECRET'",
    "--header 'Authorization: Basic SECRET'",
    "--url redis://me:SECRET@host/0",
    "--model https://SECRET@host/m",
    "--model 'https://host/m?a=1&sig=SECRET'",
    "--model 'https://host/m?mail=a@SECRET'",
    "--model https://host/m#SECRET",
    "--notify https://host/hooks/SECRET",
    "--dsn 'host=db password=SECRET'",
    "--config me:SECRET@host:/path",
    "python -c 'key = \"SECRET\"'",
    *(
        f"--extra {shlex.quote(json.dumps(document))}"
        for document in (
            {"redis": {"password": "SECRET"}},
            {"api_keys": {"SECRET": "name"}},
            {"words": ["a", "SECRET"]},
            {"url": "https://me:SECRET@host"},
            {"inner": json.dumps({"a": "SECRET"})},
        )
    ),
    """--extra '{"a": "SECRET", "a": 1}'""",
    """--extra '{"a": "SECRET"'""",
]
IN_SHELL_TEXT = [
    "echo 'api-key: SECRET' > c.yaml; vllm serve m",
    'echo "api-key: SECRET" | tee c.yaml && vllm serve m',
    "cat > key <<END\nSECRET\nEND\nvllm serve m",
    "# the key was SECRET\nvllm serve m",
    "export A='SECRET'; exec vllm serve m",
    'A="${A:-SECRET}" vllm serve m',
    "curl -u 'me:SECRET' https://host/m -o m.gguf\nllama-server -m m.gguf",
    "curl https://host/m?a=1&sig=SECRET",
    'vllm serve m --api-key "$(echo SECRET)"',
    "vllm serve m --api-key \\\n 'SECRET'",
    "vllm serve m --note 'SECRET",
]


def planted(form, secret):
    return [word.replace("SECRET", secret) for word in shlex.split(form)]
