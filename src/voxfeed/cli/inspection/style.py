"""The page's style sheet."""

STYLE = """
:root { color-scheme: light dark; --ground: #f4f5f7; --box: #fff; --ink: #1c2026; --dim: #5d6673; --line: #dde1e7;
  --accent: #3573c9 }
@media (prefers-color-scheme: dark) {
  :root { --ground: #14161a; --box: #1e2127; --ink: #e4e7ec; --dim: #98a1af; --line: #333842; --accent: #6aa5f5 } }
* { box-sizing: border-box }
body { margin: 0; background: var(--ground); color: var(--ink); font: 15px/1.5 system-ui, sans-serif }
main { max-width: 1240px; margin: auto; padding: 28px 20px 60px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 17px; margin: 28px 0 8px } h3 { font-size: 15px; margin: 0 0 10px }
header p { margin: 0 0 16px }
small { font-size: 13px; font-weight: 400; margin-left: 8px }
header p, small, dt, th, figcaption, summary, .values { color: var(--dim) }
.box, .remark { background: var(--box); border: 1px solid var(--line); border-radius: 8px }
.box { padding: 14px 16px; margin: 0 0 12px; overflow-x: auto }
.remark { padding: 8px 14px; margin: 0 0 6px; border-left-width: 4px; white-space: pre-wrap }
.bad { border-left-color: #d93b31 } .odd { border-left-color: #e0a100 }
dl { display: grid; grid-template-columns: fit-content(40%) 1fr; gap: 2px 24px; margin: 0 } dd { margin: 0 }
.bar { display: inline-block; height: 10px; min-width: 2px; margin-right: 8px; background: var(--accent) }
pre { font: 13px/1.6 ui-monospace, monospace }
.views { display: flex; flex-wrap: wrap; gap: 8px 20px }
.slices { display: flex; flex-wrap: wrap; gap: 8px; max-width: 100% }
figure { margin: 0; width: 270px }
figure div { display: flex; align-items: center; justify-content: center; height: 270px; background: #000;
  border-radius: 4px; overflow: hidden }
img { max-width: 100%; max-height: 100% }
figcaption, .values, details, table { font-size: 13px }
.values { flex: 1 1 240px; max-width: 520px } .values p { margin: 6px 0 0 }
svg { display: block; width: 100%; height: 130px; fill: var(--accent); border-bottom: 1px solid var(--dim) }
.ends { display: flex; justify-content: space-between }
.chip { white-space: nowrap; margin-right: 8px; color: var(--ink) }
.chip i { display: inline-block; width: 10px; height: 10px; margin-right: 5px; border-radius: 2px }
summary { cursor: pointer; margin-top: 4px }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: 4px 16px 4px 0; font-weight: 400 } td { border-top: 1px solid var(--line) }
th, td + td { white-space: nowrap } td:first-child { min-width: 160px }
"""
