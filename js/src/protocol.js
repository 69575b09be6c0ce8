/**
 * What the kernel sends. See mlx_notebook/notebook/views/*_stream.py.
 *
 * @typedef {{id: string, kind: "reply" | "sweep", html: string, hint: string}} Setup
 * @typedef {{settled?: string, keep?: number, tail?: string, plain?: string}} HtmlDelta
 * @typedef {{thinking?: string, calls?: string, answer?: HtmlDelta}} TextDelta
 * @typedef {{phase: string, label: string, share?: number, notice?: string}} Status
 * @typedef {{note: string, footer: string}} Ending
 * @typedef {{rank: number, html: string}} SweepRow
 * @typedef {{rates?: string, rows?: SweepRow[], texts?: Record<string, string>, cards?: TextDelta[], notes?: [number, string][]}} SweepDelta
 * @typedef {{number: number, keyframe?: boolean, status?: Status, ending?: Ending} & TextDelta & SweepDelta} Message
 */
export {};
