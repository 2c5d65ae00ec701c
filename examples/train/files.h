/* Reads the text and writes the weights. */
#ifndef TRAIN_FILES_H_
#define TRAIN_FILES_H_

#include <errno.h>
#include <iconv.h>
#include <sys/stat.h>

#include "model.h"
#include "options.h"

enum { MAX_TEXT_BYTES = 64 << 20 };

static const char BUILT_IN_TEXT[] =
#include "text.inc"
    ;

/* UTF-8, in which the model takes each byte for a character. */
typedef struct {
    unsigned char* bytes;
    size_t length;
} Text;

/* iconv takes the byte order from the mark. Returns false if the text is not valid UTF-16. */
static bool from_utf16(Text* text) {
    char* from = (char*)text->bytes;
    size_t left = text->length, room = 2 * text->length;
    unsigned char* converted = (unsigned char*)host_zeros(room);
    char* to = (char*)converted;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (converter == (iconv_t)-1) return false;
    iconv(converter, &from, &left, &to, &room);
    iconv_close(converter);
    free(text->bytes);
    text->bytes = converted;
    text->length = (unsigned char*)to - converted;
    return left == 0;
}

/* Drops a UTF-8 byte-order mark and unifies line ends, so that the editor makes no difference. */
static Text normalize(Text text) {
    size_t kept = 0;
    for (size_t i = memcmp(text.bytes, "\xef\xbb\xbf", 3) == 0 ? 3 : 0; i < text.length; i++) {
        bool is_return = text.bytes[i] == '\r';
        text.bytes[kept++] = is_return ? '\n' : text.bytes[i];
        if (is_return && i + 1 < text.length && text.bytes[i + 1] == '\n') i++;
    }
    text.length = kept;
    return text;
}

static bool read_text(const char* path, Text* text) {
    text->bytes = (unsigned char*)host_zeros(MAX_TEXT_BYTES + 1);
    if (path == NULL) {
        text->length = strlen(BUILT_IN_TEXT);
        memcpy(text->bytes, BUILT_IN_TEXT, text->length);
        return true;
    }
    FILE* file = fopen(path, "rb");
    if (file == NULL) return refuse("cannot open %s: %s", path, strerror(errno));
    text->length = fread(text->bytes, 1, MAX_TEXT_BYTES + 1, file);
    int failure = ferror(file) ? errno : 0;
    fclose(file);
    if (failure != 0) return refuse("cannot read %s: %s", path, strerror(failure));
    if (text->length > MAX_TEXT_BYTES)
        return refuse("%s is over %d MiB; train on a part of it", path, MAX_TEXT_BYTES >> 20);
    bool is_utf16 = !memcmp(text->bytes, "\xff\xfe", 2) || !memcmp(text->bytes, "\xfe\xff", 2);
    if (is_utf16 && !from_utf16(text))
        return refuse("cannot convert %s from UTF-16; save it as UTF-8", path);
    *text = normalize(*text);
    if (memchr(text->bytes, '\0', text->length) != NULL)
        return refuse("%s is not text, or is UTF-16 without a byte-order mark; save it as UTF-8",
                      path);
    return text->length >= WINDOW || refuse("%s needs at least %d characters", path, WINDOW);
}

/* Finds out before training, and without harming a file that is already there. */
static bool can_save(const char* path, const char* text_path) {
    struct stat target, text;
    bool exists = stat(path, &target) == 0;
    if (exists && text_path != NULL && stat(text_path, &text) == 0 &&
        text.st_dev == target.st_dev && text.st_ino == target.st_ino)
        return refuse("--save %s would overwrite the text; choose another name", path);
    FILE* file = fopen(path, exists ? "ab" : "wbx");
    if (file == NULL) return refuse("cannot write %s: %s", path, strerror(errno));
    fclose(file);
    if (!exists) remove(path);
    return true;
}

/* NumPy's format 1.0: ten fixed bytes, a description padded to 118, then the data. */
static bool save_weights(const char* path, const float* weights, int count) {
    char description[118];
    snprintf(description, sizeof description,
             "{'descr': '<f4', 'fortran_order': False, 'shape': (%d,)}", count);
    FILE* file = fopen(path, "wb");
    if (file == NULL) return refuse("cannot write %s: %s", path, strerror(errno));
    fwrite("\x93NUMPY\x01\x00\x76\x00", 1, 10, file);
    fprintf(file, "%-117s\n", description);
    fwrite(weights, sizeof *weights, count, file);
    bool written = !ferror(file);
    return (fclose(file) == 0 && written) || refuse("cannot write %s: %s", path, strerror(errno));
}

#endif
