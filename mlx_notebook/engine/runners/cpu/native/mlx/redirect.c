/* Point one of libmlx's imported functions at another.
 *
 * Preloading a library would have to happen before mlx is imported, and would reach every other
 * library in the process too. Rewriting libmlx's own import table has neither drawback.
 */
#define _GNU_SOURCE
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../common.h"

typedef struct {
  const char *symbol;
  void *replacement, *original;
} Redirect;

static int visit(struct dl_phdr_info *library, size_t size, void *data) {
  Redirect *redirect = data;
  const char *name = strrchr(library->dlpi_name, '/');
  if (!name || strcmp(name, "/libmlx.so")) return 0;

  const Elf64_Dyn *entry = NULL;
  for (int i = 0; i < library->dlpi_phnum; i++)
    if (library->dlpi_phdr[i].p_type == PT_DYNAMIC)
      entry = (const Elf64_Dyn *)(library->dlpi_addr + library->dlpi_phdr[i].p_vaddr);

  /* glibc has already made these addresses absolute. MLX has no wheel for another libc. */
  const Elf64_Rela *imports = NULL;
  const Elf64_Sym *symbols = NULL;
  const char *names = NULL;
  size_t count = 0;
  for (; entry && entry->d_tag != DT_NULL; entry++) {
    if (entry->d_tag == DT_JMPREL) imports = (const Elf64_Rela *)entry->d_un.d_ptr;
    if (entry->d_tag == DT_PLTRELSZ) count = entry->d_un.d_val / sizeof(Elf64_Rela);
    if (entry->d_tag == DT_SYMTAB) symbols = (const Elf64_Sym *)entry->d_un.d_ptr;
    if (entry->d_tag == DT_STRTAB) names = (const char *)entry->d_un.d_ptr;
  }
  if ((Elf64_Addr)imports < library->dlpi_addr || !symbols || !names) return 1;

  uintptr_t page = sysconf(_SC_PAGESIZE);
  for (size_t i = 0; i < count; i++) {
    if (strcmp(names + symbols[ELF64_R_SYM(imports[i].r_info)].st_name, redirect->symbol)) continue;
    uintptr_t slot = library->dlpi_addr + imports[i].r_offset;
    if (mprotect((void *)(slot & -page), page, PROT_READ | PROT_WRITE)) continue;
    redirect->original = *(void **)slot;
    *(void **)slot = redirect->replacement;
  }
  return 1;
}

/* Returns what the import pointed at, which a second call can put back, or NULL if libmlx does not import the symbol. */
EXPORT void *redirect_import(const char *symbol, void *replacement) {
  Redirect redirect = {symbol, replacement, NULL};
  dl_iterate_phdr(visit, &redirect);
  return redirect.original;
}
