// Runs Perfetto's trace processor, as built for its web page, on the RPC stream in stdin, and writes its replies.
// The build expects to be a web worker, so it gets the few globals of one. Usage: node trace_processor.js FOLDER
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const folder = process.argv[2];
const worker = vm.createContext({
  WorkerGlobalScope: class {},
  location: { href: "" },
  XMLHttpRequest: class {
    open(method, name) {
      this.response = fs.readFileSync(path.join(folder, name));
    }
    send() {}
  },
  console: new console.Console(process.stderr),
  crypto,
  performance,
  TextDecoder,
  Uint8Array,
});
worker.self = worker;
vm.runInContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);

// The processor finishes starting in a promise.
setImmediate(() => {
  const port = { postMessage: (reply) => process.stdout.write(reply) };
  worker.onmessage({ data: port });
  port.onmessage({ data: fs.readFileSync(0) });
});
