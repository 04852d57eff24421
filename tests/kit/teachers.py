"""An OpenAI-compatible server on loopback, which knows the tiny task and can be made to misbehave."""

import contextlib
import http.server
import json
import threading

from kit import tiny


def knowing(body):
    """Labels a prompt, writes prompts or pairs when asked for them, and judges by equality."""
    system, asked = body["messages"][0]["content"], body["messages"][-1]["content"]
    if system.startswith("You write inputs"):
        own = [text for text, label in tiny.ROWS if label == json.loads(asked)["label"]]
        return json.dumps({"inputs": [*own[4 * body["seed"] :][:4], f"The {body['seed']} card is late."]})
    if system.startswith("You write questions"):
        facts = [line.split(" is ") for line in json.loads(asked)["passage"].splitlines() if " is " in line]
        pairs = [{"question": f"What is {thing.lower()}?", "answer": f"It is {fact}"} for thing, fact in facts[:2]]
        return json.dumps(
            {"pairs": [*pairs, {"question": f"What does {facts[0][0]} cost?", "answer": "It costs 9999."}]}
        )
    if system.startswith("You grade"):
        return "yes" if json.loads(asked)["reference"] == json.loads(asked)["candidate"] else "No."
    return next((label for trouble, label in tiny.TROUBLES.items() if trouble in asked), "I do not know")


def completion(text, finish="stop", **more):
    return {
        "choices": [{"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": text, **more}}]
    }


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        server.requests.append(body | {"headers": {name.lower(): each for name, each in self.headers.items()}})
        reply = server.answer(body) if self.path == "/v1/chat/completions" else (404, {"error": {"message": "No page"}})
        status, sent, *headers = (200, completion(reply)) if isinstance(reply, str) else reply
        data = json.dumps(sent).encode()
        with contextlib.suppress(OSError):
            self.send_response(status or 200)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(data),
                **dict(*headers),
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data if status else data[:20])


@contextlib.contextmanager
def serving(answer=knowing):
    """`answer` gives a text, or a status, a body and perhaps headers. With the status None, the body is cut off."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def write_config(folder, model, url=None, rows=tiny.ROWS, **changes):
    """The usual job, on prompts that have no answers."""
    (folder / "inputs.csv").write_text("".join(f'"{text}"\n' for text, _ in [("text", ""), *rows]), encoding="utf-8")
    teacher = {"model": "big:70b", "url": url, "inputs": "inputs.csv", "instruction": "Say what to do."}
    teacher |= {"labels": list(tiny.TROUBLES.values())} | changes.pop("teacher", {})
    data = {"train": None, "response": None} | changes.pop("data", {})
    return tiny.write_config(folder, model, teacher=teacher, data=data, **changes)
