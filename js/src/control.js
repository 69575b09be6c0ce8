/**
 * Send a request on the kernel's control channel, which is read even while a cell runs. notebook/control.py answers.
 *
 * @param {any} kernel JupyterLab's connection to it. Other front ends have none.
 * @param {object} content
 * @returns {Promise<any>} The answer, which is empty if nothing gave one.
 */
export async function request(kernel, content) {
  let answer = {};
  if (kernel?.connectionStatus !== "connected" || kernel.status === "dead") return answer;
  const header = {
    msg_type: "mlx_notebook_request",
    msg_id: `mlxn-${Math.random()}`,
    session: kernel.clientId,
    username: "",
    date: new Date().toISOString(),
    version: "5.3",
  };
  try {
    const message = { channel: "control", header, parent_header: {}, metadata: {}, content, buffers: [] };
    const future = kernel.sendControlMessage(message, false);
    future.onIOPub = (/** @type {any} */ reply) => {
      if (reply.header.msg_type === "mlx_notebook_answer") answer = reply.content;
    };
    await future.done;
  } catch {
    // The kernel was restarted or shut down before it answered.
  }
  return answer;
}
