// Bundles src/ into static/, with the licences of the libraries in the bundle.
import { readFileSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const { dependencies } = JSON.parse(readFileSync("package.json", "utf8"));
const licences = Object.entries(dependencies).map(
  ([name, version]) => `${name} ${version}\n\n${readFileSync(`node_modules/${name}/LICENSE`)}`,
);
writeFileSync("static/LICENSES.txt", licences.join("\n\n"));

await build({
  entryPoints: ["src/main.tsx", "src/style.css"].map((file) => ({ in: file, out: "console" })),
  outdir: "static",
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  banner: { js: "/* Built from app/console/src. Includes Preact and uPlot; see LICENSES.txt. */" },
});
