// Builds src/ into the Python package, and extension/ into a prebuilt JupyterLab extension. Both results are
// committed, so that installing needs no Node. With --check, nothing committed changes, and a stale result fails.
import { execFileSync } from "node:child_process";
import { cpSync, existsSync, readdirSync, readFileSync, rmSync, statSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { build } from "esbuild";

const { resolve } = createRequire(import.meta.url);

/** @param {string} outdir */
async function buildViews(outdir) {
  const shared = { bundle: true, minify: true, target: "es2022", outdir };
  await build({ ...shared, entryPoints: ["src/widget.js", "src/*.css"], format: "esm" });
  await build({ ...shared, entryPoints: ["src/inspector.js", "src/copy-handler.js"], format: "iife" });
}

/** Runs JupyterLab's builder, which writes to the `outputDir` that extension/package.json names. */
function buildExtension() {
  const builder = resolve("@jupyter/builder/lib/build-labextension.js");
  const core = resolve("@jupyterlab/core-meta/core.package.json");
  const options = ["--core-package-file", core, "extension"];
  execFileSync(process.execPath, [builder, ...options], { encoding: "utf8", stdio: "pipe" });
}

/** The name and text of each file under a folder. @param {string} folder */
function contents(folder) {
  const names = existsSync(folder) ? readdirSync(folder, { recursive: true }).sort() : [];
  const files = names.filter((name) => statSync(join(folder, name)).isFile());
  return files.map((name) => [name, readFileSync(join(folder, name), "utf8")]);
}

/** @param {string} built @param {string} committed */
function publish(built, committed) {
  if (isDeepStrictEqual(contents(built), contents(committed))) return;
  if (process.argv.includes("--check")) {
    console.error(`${committed} is stale. Run \`npm run build\` in js/ and commit the result.`);
    process.exitCode = 1;
  } else {
    rmSync(committed, { recursive: true, force: true });
    cpSync(built, committed, { recursive: true });
  }
}

rmSync("build", { recursive: true, force: true });
await buildViews("build/static");
buildExtension();
publish("build/static", "../mlx_notebook/static");
publish("build/labextension", "labextensions/mlx-notebook");
