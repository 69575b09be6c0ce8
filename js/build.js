// Bundles src/ into the Python package. With --check, fails if the committed bundles are stale.
import { readFile, writeFile } from "node:fs/promises";
import { build } from "esbuild";

const shared = { bundle: true, minify: true, write: false, target: "es2022", outdir: "../mlx_notebook/static" };
const results = await Promise.all([
  build({ ...shared, entryPoints: ["src/widget.js", "src/widget.css", "src/inspector.css"], format: "esm" }),
  build({ ...shared, entryPoints: ["src/inspector.js"], format: "iife" }),
]);

for (const { path, text } of results.flatMap((result) => result.outputFiles)) {
  if (!process.argv.includes("--check")) {
    await writeFile(path, text);
  } else if (text !== (await readFile(path, "utf8").catch(() => ""))) {
    console.error(`${path} is stale. Run \`npm run build\` in js/ and commit the result.`);
    process.exitCode = 1;
  }
}
